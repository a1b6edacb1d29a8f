"""What the command line writes to standard error: progress lines, and one line for an error."""

import inspect
import logging
import os
import sys
import traceback
from typing import NoReturn

from absl import flags

from moe_jax.errors import InputError, RunError, first_line


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each line, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def _is_orbax_error(record: logging.LogRecord) -> bool:
    """Whether Orbax logged this error, or asyncio did so for one of Orbax's tasks."""
    frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else ()
    places = [record.pathname, record.getMessage(), *(frame.filename for frame in frames)]
    signs = ("/orbax/", ".orbax-checkpoint-tmp")  # Its source, or the folder of a save in progress.
    is_orbax = any(sign in place for sign in signs for place in places)
    return record.levelno >= logging.ERROR and is_orbax


def set_up_logging() -> None:
    logger = logging.getLogger("moe_jax")
    logger.handlers = [_StderrHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)

    # When one of Orbax's reads or writes fails, we report it. The others in flight then fail too,
    # and each would print a traceback, from a finaliser or through a logger.
    def unless_abandoned(unraisable: sys.UnraisableHookArgs) -> None:
        is_late = str(unraisable.exc_value) == "Event loop is closed"
        if not (is_late or inspect.iscoroutine(unraisable.object)):
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = unless_abandoned
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: not _is_orbax_error(record))
    # It also warns at each save that it has not merged a format that we do not use.
    logging.getLogger("absl").addFilter(lambda record: "merge of OCDBT" not in record.getMessage())


def exit_at_once(status: int) -> NoReturn:
    """A normal exit would wait for threads or peers that may never finish."""
    sys.stderr.flush()
    os._exit(status)


def report(error: Exception) -> int:
    """Prints the error and returns the exit status: 2 for bad input, otherwise 1."""
    message = str(error) if isinstance(error, InputError | RunError) else first_line(error)
    print(f"moe-jax: error: {message}", file=sys.stderr)
    return 2 if isinstance(error, InputError | flags.Error) else 1
