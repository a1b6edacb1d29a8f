"""`moe-jax sweep`."""

import logging

from moe_jax.cli.config_flags import read_config_file, read_settings
from moe_jax.cli.user_files import call_config_file
from moe_jax.errors import require
from moe_jax.workflows.grid import make_cells

log = logging.getLogger(__name__)


def usage() -> str:
    return """Usage: moe-jax sweep --workdir=DIR --config=FILE [--config.FIELD=VALUE ...]

Trains every cell of a grid, and writes results.csv and report.html. The same command again skips
the cells that are finished and resumes the others.

  --workdir   The sweep's folder.
  --config    A Python file with get_config() for the base settings and get_sweep() for the grid.
  --cell      Run only the cell of this number, from 0, as a task of a Slurm array does.
  --list      Print each cell's number and name, and run nothing.

`moe-jax train --help` lists the fields."""


def main(argv: list[str]) -> int:
    given, overrides = read_settings(argv, {"workdir": str, "cell": int, "list": bool})
    require(given.get("config"), "--config=FILE is required: the file that declares the sweep")
    grid = call_config_file(given["config"], "get_sweep")
    cells = make_cells(read_config_file(given["config"]), grid, overrides)
    if given.get("list"):
        print("\n".join(f"{number}\t{cell.name}" for number, cell in enumerate(cells)))
        return 0
    workdir = given.get("workdir", "")
    require(workdir, "--workdir=DIR is required: the folder that the sweep is kept in")

    from moe_jax.training.allocator import keep_freed_memory

    keep_freed_memory()
    from moe_jax.analysis.sweep_report import findings  # Slow, so only once the flags are good.
    from moe_jax.analysis.sweeps import read_sweep
    from moe_jax.workflows.sweep import run_sweep

    signal = run_sweep(cells, workdir, given.get("cell"))
    if signal:
        log.info("Run the same command to resume")
        return 128 + signal
    print(*findings(read_sweep(workdir)), f"\nSee {workdir}/report.html and results.csv", sep="\n")
    return 0
