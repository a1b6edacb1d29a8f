"""Usage: moe-jax train --workdir=DIR [--config=FILE] [--config.FIELD=VALUE ...]

Trains a Mixture-of-Experts language model. The same command again resumes the run.

  --workdir   The run's folder, for its config, checkpoints, metrics.jsonl and TensorBoard events.
  --config    A Python file whose get_config() returns the settings, or a run's config.json.
  --show_rows Print this many of the first rows, with their loss mask, instead of training.
  --wandb     Also log the metrics to this project of Weights & Biases.

On many hosts, start one process on each with these flags. A Slurm job step needs none of them.

  --coordinator     HOST:PORT where process 0 listens.
  --num_processes   How many processes there are. Alone, 1 makes a Slurm task a run of its own.
  --process_id      This one's index, from 0.
"""

import logging
import os
import re
import signal
from contextlib import nullcontext

from moe_jax.buckets import is_bucket
from moe_jax.cli.config_flags import parse_settings
from moe_jax.cli.native_output import relay_native_output
from moe_jax.cli.report import exit_at_once, report
from moe_jax.cli.summary import summary
from moe_jax.config import PART_FIELDS, Config
from moe_jax.errors import InputError, RunError
from moe_jax.files import local_path
from moe_jax.schema import Fields, flatten

log = logging.getLogger(__name__)

_OWN_FLAGS = {"workdir": str, "show_rows": int, "wandb": str}
_CLUSTER_FLAGS = {"coordinator": str, "num_processes": int, "process_id": int}


def usage() -> str:
    fields = (f"  --config.{name}={value!r}" for name, value in flatten(Config().to_dict()).items())
    arguments = (f"  --config.{name}.NAME=VALUE" for name in PART_FIELDS.values())
    return "\n".join([__doc__, "The fields, with their defaults:", *fields, *arguments])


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
    given, fields = parse_settings(argv, _OWN_FLAGS | _CLUSTER_FLAGS)
    # A first model or a stored run may change what fits together.
    workdir = given.get("workdir", "")
    may_be_stored = is_bucket(workdir) or (local_path(workdir) / "config.json").exists()
    if not fields.get("init_from") and not may_be_stored:
        Config.from_dict(fields)
    if "show_rows" in given:
        from moe_jax.training.preview import shown_rows  # Slow.

        print(shown_rows(fields, given["show_rows"], given.get("workdir")))
        return 0
    if not given.get("workdir"):
        raise InputError("--workdir=DIR is required: the folder that the run is kept in")
    cluster = coordinator, count, index = tuple(map(given.get, _CLUSTER_FLAGS))
    _check_cluster(*cluster)

    in_slurm_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    if count == 1 or not (coordinator or in_slurm_step):
        return _train(fields, workdir, given.get("wandb"))

    from moe_jax.parallel import hosts

    relay_native_output()
    try:
        if not (index or int(os.environ.get("SLURM_PROCID", 0))):
            log.info("Waiting up to 5 minutes for the other processes")
        hosts.connect(*cluster)
        if not hosts.is_leader():
            logging.getLogger("moe_jax").setLevel(logging.WARNING)
        return _train(fields, workdir, given.get("wandb"))
    except Exception as error:  # Whatever it is, the other processes must not be left waiting.
        is_ours = isinstance(error, InputError | RunError)
        status = report(error if is_ours else RunError(hosts.explain(error)))
        hosts.disconnect()
        exit_at_once(status)


def _train(fields: Fields, workdir: str, project: str | None) -> int:
    from moe_jax.training.allocator import keep_freed_memory

    if fields.get("finetune.train") != "lora":  # Its steps are long, and its memory is tight.
        keep_freed_memory()
    from moe_jax.training import train  # Slow, so only once the flags are known to be good.
    from moe_jax.training.trackers import weights_and_biases

    with weights_and_biases(project, workdir) if project else nullcontext() as on_metrics:
        result = train(fields, workdir, on_metrics=on_metrics)
    if result.signal:
        name = signal.Signals(result.signal).name
        log.info("Saved step %d after %s. Run the same command to resume", result.step, name)
        return 128 + result.signal
    if result.last_record:  # Only the leader has it.
        print(summary(result.config, result.last_record, workdir))
    return 0
