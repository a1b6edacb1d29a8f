"""Picks the subcommand, and turns its errors into one line and an exit status."""

import importlib
import os
import signal
import sys
from typing import NoReturn

from absl import flags

import moe_jax
from moe_jax.cli.report import report, set_up_logging
from moe_jax.errors import InputError, RunError

COMMANDS = {
    "train": "Train or fine-tune a model, or resume its run",
    "evaluate": "Measure a model's loss and perplexity on text",
    "generate": "Continue a text, or answer a message",
    "export": "Write a model as a folder that transformers loads",
}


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


def set_up_process() -> None:
    # Until a command has work to save, Ctrl-C ends it at once. As a KeyboardInterrupt it could be
    # swallowed in JAX's callbacks, or unwind the interpreter under a running compiler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # transformers would import PyTorch where it is installed, which takes seconds and is not used.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    set_up_logging()


def main() -> NoReturn:
    set_up_process()
    try:
        sys.exit(_run(sys.argv[1:]))
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os._exit(128 + signal.SIGPIPE)
    except (InputError, RunError, OSError, MemoryError, flags.Error) as error:
        sys.exit(report(error))
