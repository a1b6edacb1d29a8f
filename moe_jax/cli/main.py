"""Picks the subcommand, and turns its errors into one line and an exit status."""

import importlib
import signal
import sys
from typing import NoReturn

from absl import flags

import moe_jax
from moe_jax.cli.report import report, set_up_logging
from moe_jax.errors import InputError, RunError

COMMANDS = {"train": "Train a model, or resume its run"}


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
    # Until a command has work to save, Ctrl-C ends it at once. As a KeyboardInterrupt it could be
    # swallowed in JAX's callbacks, or unwind the interpreter under a running compiler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    set_up_logging()
    try:
        sys.exit(_run(sys.argv[1:]))
    except (InputError, RunError, OSError, MemoryError, flags.Error) as error:
        sys.exit(report(error))
