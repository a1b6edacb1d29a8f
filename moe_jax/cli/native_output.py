"""Passes the output of JAX's native code through a small second process, in many-host runs.

When a peer dies, JAX aborts this process from C++ with a stack trace, and no Python gets to run.
The second process outlives the abort, and says in one line what happened.
"""

import os
import re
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
# Gloo's threads write their greetings a word at a time, into one another's lines.
_GREETING_PARTS = re.compile(
    rb"\[Gloo\] Rank|is connected to|peer ranks\.|Expected number of connected peer ranks is :"
    rb"|[\d\s]"
)


def relay_native_output() -> None:
    """From now on native output goes through relays, and Python's streams go around them."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        old.flush()
        direct = os.fdopen(os.dup(descriptor), "w", 1, old.encoding, old.errors)
        setattr(sys, name, direct)
        command = [sys.executable, "-P", "-m", __name__]
        relay = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=direct, stderr=sys.stderr)
        assert relay.stdin is not None
        os.dup2(relay.stdin.fileno(), descriptor)


def _relay() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # It ends when its input does.
        signal.signal(number, signal.SIG_IGN)
    for line in sys.stdin.buffer:
        if _FATAL in line:
            details = (line + sys.stdin.buffer.read()).decode(errors="replace")
            cause = _NOT_JOINED if "RegisterTask" in details else LOST_PEER
            status = re.search(r"absl::Status: (.*)", details)
            print(f"moe-jax: error: {cause}" + (f" ({status[1]})" if status else ""))
        elif _GREETING_PARTS.sub(b"", line) and _NOISE not in line:
            os.write(1, line)


if __name__ == "__main__":
    _relay()
