"""Picks the subcommand, and turns its errors into one line and an exit status."""

import gc
import importlib
import os
import re
import signal
import sys
from typing import NoReturn

from absl import flags

import moe_jax
from moe_jax.cli.flags import read_some
from moe_jax.cli.report import exit_at_once, report, set_up_logging
from moe_jax.cli.user_files import import_plugin
from moe_jax.errors import InputError, RunError
from moe_jax.limits import cpu_quota, take_most_of_each_gpu

COMMANDS = {
    "train": "Train or fine-tune a model, or resume its run",
    "sweep": "Train a grid of settings and seeds, and report on it",
    "evaluate": "Measure a model's loss and perplexity on text",
    "generate": "Continue a text, or answer a message",
    "chat": "Talk to a model or a server in the terminal",
    "profile": "Show what a model's routers do with a text",
    "plan": "Count what a model costs to train and to serve",
    "augment": "Enlarge a rare domain with a chat model's rewritings",
    "serve": "Serve a model through OpenAI's API",
    "rollout": "Replace a running server's experts, in stages",
    "tenants": "Train an embedding that steers each tenant's routing",
    "compress": "Write a model with fewer experts",
    "quantize": "Write a model in 4 or 8 bits",
    "export": "Write a model as a folder for transformers, or a GGUF file",
}


_PLUGIN_HELP = """
--plugin=FILE imports a Python file that registers your own router, balance loss, expert form or
family. It may be repeated."""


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
        print(command.usage(), _PLUGIN_HELP, sep="\n")
        return 0
    given, arguments = read_some(arguments, {"plugin": list})
    for file in given.get("plugin", ()):
        import_plugin(file)
    try:
        return command.main(arguments)
    except InputError as error:
        if "--data " not in command.usage():
            raise
        # The readers name training's fields, which are flags here.
        message = re.sub(
            r"\bdata\.(?=(exclude|text_field|splits|special_tokens)\b)", "--", str(error)
        )
        raise InputError(re.sub(r"\bdata\.path\b", "--data", message)) from None


def set_up_process() -> None:
    # Until a command has work to save, Ctrl-C ends it at once. As a KeyboardInterrupt it could be
    # swallowed in JAX's callbacks, or unwind the interpreter under a running compiler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("USE_TORCH", "0")  # It would take seconds to import, and is not used.
    # Imports and tracing make millions of objects that live on, which the collector would rescan.
    gc.set_threshold(100_000, 20, 10)
    take_most_of_each_gpu()
    quota = cpu_quota()
    if quota and quota < (os.cpu_count() or 1):  # These libraries count the machine's cores.
        for name in ("PJRT_NPROC", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"):
            os.environ.setdefault(name, str(quota))
    set_up_logging()


def main() -> NoReturn:
    set_up_process()
    try:
        sys.exit(_run(sys.argv[1:]))
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        exit_at_once(128 + signal.SIGPIPE)
    except (InputError, RunError, OSError, MemoryError, flags.Error) as error:
        sys.exit(report(error))
