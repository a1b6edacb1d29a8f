"""Usage: moe-jax train --workdir=DIR [--config=FILE] [--config.FIELD=VALUE ...]

Trains a Mixture-of-Experts language model. The same command again resumes the run.

  --workdir   The run's folder, for its config, checkpoints, metrics.jsonl and TensorBoard events.
  --config    A Python file whose get_config() returns the settings, or a run's config.json.

On many hosts, start one process on each with these flags. A Slurm job step needs none of them.

  --coordinator     HOST:PORT where process 0 listens.
  --num_processes   How many processes there are.
  --process_id      This one's index, from 0.
"""

import logging
import os
import re
import signal

from absl import flags

from moe_jax.cli.config_flags import parse_config
from moe_jax.cli.native_output import relay_native_output
from moe_jax.cli.report import report
from moe_jax.cli.summary import summary
from moe_jax.config import Config, flatten
from moe_jax.errors import InputError, RunError

log = logging.getLogger(__name__)


def usage() -> str:
    fields = (f"  --config.{name}={value!r}" for name, value in flatten(Config().to_dict()).items())
    return "\n".join([__doc__, "The fields, with their defaults:", *fields])


def _check_cluster(coordinator: str | None, count: int | None, index: int | None) -> None:
    if coordinator is None and count is None and index is None:
        return
    if coordinator is None or count is None or index is None:
        raise InputError("--coordinator, --num_processes and --process_id go together")
    address = re.fullmatch(r".+:(\d+)", coordinator)
    if not address or not 0 < int(address[1]) < 65536:
        raise InputError(f"--coordinator must be HOST:PORT, got {coordinator!r}")
    if not 0 <= index < count:
        raise InputError(f"--process_id ({index}) must be from 0 to --num_processes ({count}) - 1")


def main(argv: list[str]) -> int:
    parser = flags.FlagValues()
    for name in ("workdir", "config", "coordinator"):
        flags.DEFINE_string(name, None, "See --help.", flag_values=parser)
    for name in ("num_processes", "process_id"):
        flags.DEFINE_integer(name, None, "See --help.", flag_values=parser)
    overrides = parser(argv, known_only=True)
    config = parse_config(parser.config, overrides)
    if not parser.workdir:
        raise InputError("--workdir=DIR is required: the folder that the run is kept in")
    cluster = parser.coordinator, parser.num_processes, parser.process_id
    _check_cluster(*cluster)

    import jax  # Slow, so only once the flags are known to be good.

    from moe_jax.parallel import hosts
    from moe_jax.training import train
    from moe_jax.training.allocator import keep_freed_memory

    if parser.coordinator or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        relay_native_output()
        hosts.connect(*cluster)
    if not hosts.is_leader():
        logging.getLogger("moe_jax").setLevel(logging.WARNING)
    if jax.default_backend() == "cpu":
        keep_freed_memory()
    try:
        result = train(config, parser.workdir)
    except (InputError, RunError) as error:
        if jax.process_count() == 1:
            raise
        hosts.leave(report(error))
    if result.signal:
        name = signal.Signals(result.signal).name
        log.info("Saved step %d after %s. Run the same command to resume", result.step, name)
        return 128 + result.signal
    if hosts.is_leader():
        print(summary(config, result.last_record or {}, parser.workdir))
    return 0
