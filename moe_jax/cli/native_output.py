"""Passes the output of JAX's native code through a small second process, in many-host runs.

When a peer dies, JAX aborts this process from C++ with a stack trace, and no Python gets to run.
The second process outlives the abort, and says in one line what happened.
"""

import os
import signal
import subprocess
import sys

from moe_jax.errors import LOST_PEER

_FATAL = b"JAX distributed service detected fatal errors"
_NOT_JOINED = (
    "could not join the other processes; check that all are started, with the same --coordinator "
    "and --num_processes and each with its own --process_id"
)
_NOISE = b"Polled an error from coordination service"


def relay_native_output() -> None:
    """From now on native errors go through the relay, and Python's streams go around it.

    Native standard output is dropped. It holds only Gloo's greetings, which its threads write a
    word at a time into one another's lines, so no filter would know them.
    """
    command = [sys.executable, "-P", "-m", __name__]
    relay = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    assert relay.stdin is not None
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        old.flush()
        direct = os.fdopen(os.dup(descriptor), "w", 1, old.encoding, old.errors)
        setattr(sys, name, direct)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(relay.stdin.fileno(), 2)


def _relay() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # It ends when its input does.
        signal.signal(number, signal.SIG_IGN)
    for line in sys.stdin.buffer:
        if _FATAL in line:
            details = line + sys.stdin.buffer.read()
            cause = _NOT_JOINED if b"RegisterTask" in details else LOST_PEER
            print(f"moe-jax: error: {cause}", file=sys.stderr)
        elif line.strip() and _NOISE not in line:
            os.write(2, line)


if __name__ == "__main__":
    _relay()
