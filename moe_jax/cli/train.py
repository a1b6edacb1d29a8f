"""Usage: moe-jax train --workdir=DIR [--config=FILE] [--config.FIELD=VALUE ...]

Trains a Mixture-of-Experts language model. The same command again resumes the run.

  --workdir   The run's folder, for its config, checkpoints, metrics.jsonl and TensorBoard events.
  --config    A Python file whose get_config() returns the settings, or a run's config.json.

On many hosts, start one process on each with these flags. A Slurm job step needs none of them.

  --coordinator     HOST:PORT where process 0 listens.
  --num_processes   How many processes there are. Alone, 1 makes a Slurm task a run of its own.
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
    if coordinator is None and count in (None, 1) and index is None:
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

    in_slurm_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    if parser.num_processes == 1 or not (parser.coordinator or in_slurm_step):
        return _train(config, parser.workdir)

    from moe_jax.parallel import hosts

    relay_native_output()
    try:
        if not (parser.process_id or int(os.environ.get("SLURM_PROCID", 0))):
            log.info("Waiting up to 5 minutes for the other processes")
        hosts.connect(*cluster)
        if not hosts.is_leader():
            logging.getLogger("moe_jax").setLevel(logging.WARNING)
        return _train(config, parser.workdir)
    except Exception as error:  # Whatever it is, the other processes must not be left waiting.
        is_ours = isinstance(error, InputError | RunError)
        hosts.leave(report(error if is_ours else RunError(hosts.explain(error))))


def _train(config: Config, workdir: str) -> int:
    import jax  # Slow, so only once the flags are known to be good.

    from moe_jax.training import train
    from moe_jax.training.allocator import keep_freed_memory

    if jax.default_backend() == "cpu":
        keep_freed_memory()
    result = train(config, workdir)
    if result.signal:
        name = signal.Signals(result.signal).name
        log.info("Saved step %d after %s. Run the same command to resume", result.step, name)
        return 128 + result.signal
    if result.last_record:  # Only the leader has it.
        print(summary(config, result.last_record, workdir))
    return 0
