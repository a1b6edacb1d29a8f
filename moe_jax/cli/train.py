"""Usage: moe-jax train --workdir=DIR [--config=FILE] [--config.FIELD=VALUE ...]

Trains a Mixture-of-Experts language model. The same command again resumes the run.

  --workdir   The run's folder, for its config, checkpoints, metrics.jsonl and TensorBoard events.
  --config    A Python file whose get_config() returns the settings.
"""

import logging
import signal

from absl import flags

from moe_jax.cli.config_flags import parse_config
from moe_jax.cli.summary import summary
from moe_jax.config import Config, flatten
from moe_jax.errors import InputError, RunError, first_line

log = logging.getLogger(__name__)


def usage() -> str:
    fields = (f"  --config.{name}={value!r}" for name, value in flatten(Config().to_dict()).items())
    return "\n".join([__doc__, "The fields, with their defaults:", *fields])


def main(argv: list[str]) -> int:
    parser = flags.FlagValues()
    workdir = flags.DEFINE_string("workdir", None, "The run's folder.", flag_values=parser)
    config_file = flags.DEFINE_string("config", None, "A config file.", flag_values=parser)
    overrides = parser(argv, known_only=True)
    config = parse_config(config_file.value, overrides)
    if not workdir.value:
        raise InputError("--workdir=DIR is required: the folder that the run is kept in")

    import jax  # Slow, so only once the flags are known to be good.

    from moe_jax.training import train
    from moe_jax.training.allocator import keep_freed_memory

    if jax.default_backend() == "cpu":
        keep_freed_memory()
    try:
        result = train(config, workdir.value)
    except jax.errors.JaxRuntimeError as error:  # Most often, out of memory.
        raise RunError(first_line(error)) from None
    if result.signal:
        name = signal.Signals(result.signal).name
        log.info("Saved step %d after %s. Run the same command to resume", result.step, name)
        return 128 + result.signal
    print(summary(config, result.last_record or {}, workdir.value))
    return 0
