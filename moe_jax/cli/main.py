"""Picks the subcommand, and turns its errors into one line and an exit status."""

import importlib
import logging
import signal
import sys
from typing import Any, NoReturn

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


def _set_up_logging() -> None:
    logger = logging.getLogger("moe_jax")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)

    # When one of Orbax's reads or writes fails, we report it. Its others then fail too, and each
    # would print a traceback in one of these three ways.
    def unless_loop_closed(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if str(error) != "Event loop is closed":
            sys.__excepthook__(kind, error, trace)

    sys.excepthook = unless_loop_closed
    sys.unraisablehook = lambda _: None
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def main() -> NoReturn:
    _set_up_logging()
    try:
        sys.exit(_run(sys.argv[1:]))
    except (InputError, RunError, OSError, MemoryError, flags.Error) as error:
        message = str(error) if isinstance(error, InputError | RunError) else first_line(error)
        print(f"moe-jax: error: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | flags.Error) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
