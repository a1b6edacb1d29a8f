"""Renders a chat template in a process of its own, within limits of time and memory.

A template comes with a checkpoint. Jinja's sandbox keeps it from files and from Python, but not
from looping for ever or filling the memory, and a thread could not be stopped.
"""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence

from moe_jax.errors import InputError, RunError, first_line

MAX_SECONDS = 2
MAX_MEMORY_BYTES = 10**9
MAX_CHARS = 16_000_000


def _end(process: subprocess.Popen) -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:  # Closes its pipes, and waits for it.
        pass


class ChatTemplate:
    """A template with its variables, such as `eos_token`. Any thread may use it."""

    def __init__(self, template: str, variables: Mapping[str, object]) -> None:
        self._arguments = {**variables, "chat_template": template, "add_generation_prompt": True}
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],  # By path, as this package is slow to import.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"TRANSFORMERS_VERBOSITY": "error", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # A server still renders while it drains after Ctrl-C.
        )
        self._end_process = weakref.finalize(self, _end, self._process)

    def _restart(self) -> None:
        self._end_process()
        self._start()

    def _ask(self, request: bytes) -> bytes:
        """The answer's line, or nothing if the process has ended."""
        assert self._process.stdin
        assert self._process.stdout
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            return self._process.stdout.readline()
        except BrokenPipeError:
            return b""
        except BaseException:  # After an interrupt, the next caller would get this answer.
            self._restart()
            raise

    def render(self, messages: Sequence[Mapping[str, object]]) -> str:
        """A conversation, up to where the assistant's answer begins."""
        request = json.dumps({**self._arguments, "conversations": [messages]}, default=str)
        with self._lock:
            if self._process.poll() is not None:
                self._restart()
            line = self._ask(request.encode() + b"\n")
            if not line.endswith(b"\n"):
                status = self._process.wait()
                self._restart()
                if status != -signal.SIGALRM:
                    raise RunError(f"the chat template's process ended with status {status}")
                raise InputError(f"the chat template did not finish within {MAX_SECONDS} seconds")
        answer = json.loads(line)
        if "error" in answer:
            raise InputError(f"the chat template refused the messages: {answer['error']}")
        return answer["text"]


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # It would take seconds to import.
    from transformers.utils.chat_template_utils import render_jinja_template

    with contextlib.suppress(ValueError, OSError):  # A lower limit may be set already.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # It ends the process, whatever that is doing.
    for line in sys.stdin.buffer:
        signal.alarm(MAX_SECONDS)
        try:
            text = render_jinja_template(**json.loads(line))[0][0]
            if len(text) > MAX_CHARS:
                raise ValueError(f"its text is over the limit of {MAX_CHARS:,} characters")
            answer = {"text": text}
        except Exception as error:  # A template may raise anything.
            answer = {"error": first_line(error)}
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
