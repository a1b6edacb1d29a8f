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

from moe_jax.errors import InputError, RunError, first_line, require

MAX_SECONDS = 2
MAX_MEMORY_BYTES = 10**9
MAX_CHARS = 16_000_000

_OWN_VARIABLES = {"chat_template", "conversations", "messages", "tools"}


def _end(process: subprocess.Popen) -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:  # Closes its pipes, and waits for it.
        pass


class ChatTemplate:
    """A template with its special tokens, such as `eos_token`. Any thread may use it.

    Attributes:
        sources: the template's text under "default", and under "tool_use" if that differs.
    """

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, object]) -> None:
        self.sources = sources
        self._special_tokens = special_tokens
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

    def source(self, has_tools: bool) -> str:
        default = self.sources["default"]
        return self.sources.get("tool_use", default) if has_tools else default

    def render(
        self,
        messages: Sequence[Mapping[str, object]],
        tools: Sequence[Mapping[str, object]] = (),
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """A conversation, by default up to where the assistant's answer begins."""
        for name in variables or ():
            is_taken = name in _OWN_VARIABLES or name in self._special_tokens
            require(not is_taken, f"the chat template's variable {name} cannot be set")
        arguments = {
            "add_generation_prompt": True,
            **(variables or {}),
            **self._special_tokens,
            "chat_template": self.source(bool(tools)),
            "conversations": [messages],
            "tools": tools or None,
        }
        request = json.dumps(arguments, default=str)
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
