"""The errors that the command line reports in one line, without a traceback."""

import importlib
from types import ModuleType

LOST_PEER = "lost contact with another process; start them all again to resume"


class InputError(ValueError):
    """A config, corpus or run folder that cannot be used. The message names the cause."""


class RunError(RuntimeError):
    """A run that cannot go on. The message says what is left on disk."""


class Busy(InputError):
    """Another process has the run folder."""


class TooLong(InputError):
    """A prompt that does not fit the context."""

    def __init__(self, context: int, tokens: int | None = None) -> None:
        size = f"has {tokens:,} tokens" if tokens else "is too long"
        super().__init__(f"the prompt {size}, and the context holds {context:,} tokens")


class Diverged(RunError):
    """A run's gradients are no longer finite."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports a module that one of the package's extras provides."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed; install moe-jax with its `{extra}` extra, "
            f'as in: pip install ".[{extra}]"'
        ) from None
