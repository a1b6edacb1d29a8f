"""Picks the subcommand, and turns its errors into one line and an exit status."""

import importlib
import logging
import signal
import sys
from typing import NoReturn

from absl import flags

import moe_jax
from moe_jax.errors import InputError, RunError, first_line

COMMANDS = {"train": "Train a model, or resume its run"}


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each line, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


def _usage() -> str:
    rows = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return f"Usage: moe-jax COMMAND [FLAGS]\n\n{rows}\n\n`moe-jax COMMAND --help` lists its flags."


def _run(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help", "help", "--version"):
        print(f"moe-jax {moe_jax.__version__}" if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        raise InputError(f"unknown command {name!r}; the commands are {', '.join(COMMANDS)}")
    command = importlib.import_module(f"moe_jax.cli.{name}")
    if {"-h", "--help"} & set(arguments):
        print(command.usage())
        return 0
    return command.main(arguments)


def main() -> NoReturn:
    logger = logging.getLogger("moe_jax")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    # Orbax logs a traceback through these before it raises the error that we report.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        sys.exit(_run(sys.argv[1:]))
    except (InputError, RunError, OSError, MemoryError, flags.Error) as error:
        message = str(error) if isinstance(error, InputError | RunError) else first_line(error)
        sys.unraisablehook = lambda _: None  # Orbax's other reads fail too, each with a traceback.
        print(f"moe-jax: error: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | flags.Error) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
