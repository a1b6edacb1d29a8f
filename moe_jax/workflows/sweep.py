"""Trains a sweep's cells one after another, each in a run folder of its own."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from moe_jax.analysis import sweeps
from moe_jax.analysis.sweep_report import write_sweep_report
from moe_jax.errors import Busy, Diverged, InputError, require
from moe_jax.files import SWEEP_LOCK, local_path, replacing
from moe_jax.locks import locked
from moe_jax.training import train
from moe_jax.workflows.grid import Cell

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _only_progress() -> Iterator[None]:
    """Each run would introduce its corpus and model again."""
    with contextlib.ExitStack() as stack:
        for name in ("loop", "start"):
            logger = logging.getLogger(f"moe_jax.training.{name}")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


def _run_cell(cell: Cell, folder: Path, validation: dict[str, int]) -> tuple[str, int | None]:
    """What became of the cell, and the signal that interrupted it if one did."""
    mark = folder / sweeps.DIVERGED_FILE
    settings = json.dumps(cell.fields, sort_keys=True, default=str)
    if mark.exists() and mark.read_text() == settings:
        return "diverged earlier", None
    mark.unlink(missing_ok=True)
    try:
        with _only_progress():
            result = train(cell.fields | validation, folder)
    except Diverged:
        with replacing(mark) as file:
            file.write(settings.encode())
        return "diverged", None
    except Busy:
        return "left to the process that is running it", None
    except InputError as error:
        raise InputError(f"cell {cell.name}: {error}") from None
    if result.signal:
        return f"saved at step {result.step}", result.signal
    assert result.last_record
    loss = sweeps.final_loss(result.config, result.last_record)
    return "diverged" if loss is None else f"final loss {loss:.3f}", None


def run_sweep(cells: list[Cell], workdir: str | Path, only: int | None = None) -> int | None:
    """Runs all cells that are not finished, or cell number `only`, and writes the results so far.

    Returns the signal that ended it early, if one did.
    """
    require(only is None or 0 <= only < len(cells), f"--cell must be from 0 to {len(cells) - 1}")
    root = local_path(workdir)
    sweeps.check_folder(root)
    root.mkdir(parents=True, exist_ok=True)
    lock = root / SWEEP_LOCK  # A Slurm array's tasks all write the same files.
    with locked(lock, lambda: None):
        validation = sweeps.write_index(root, list(cells))

    for index in range(len(cells)) if only is None else [only]:
        cell = cells[index]
        start = time.monotonic()
        log.info(
            "Cell %d of 0-%d: %s",
            index,
            len(cells) - 1,
            sweeps.setting_name(cell.labels | {"seed": str(cell.seed)}),
        )
        outcome, signal = _run_cell(cell, root / sweeps.CELLS / cell.name, validation)
        log.info("  %s, in %.0f s", outcome, time.monotonic() - start)
        if signal:
            return signal
    with locked(lock, lambda: None):
        write_sweep_report(sweeps.read_sweep(root), root)
    return None
