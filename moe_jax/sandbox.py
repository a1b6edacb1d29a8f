"""Runs a function on input that we do not trust, in a process with limits of time and memory.

A thread could not be stopped, and a crash in it would end the whole program.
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
from collections.abc import Callable

from moe_jax.errors import InputError, RunError, first_line

MAX_SECONDS = 2
MAX_MEMORY_BYTES = 10**9


def _end(process: subprocess.Popen) -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:  # Closes its pipes, and waits for it.
        pass


class Sandbox:
    """The caller's side. Any thread may use it.

    Args:
        script: a Python file that calls `serve`.
        subject: what the input is, for messages, such as "the chat template".
        refusal: how the message begins when the function raises an error.
    """

    def __init__(self, script: str, subject: str, refusal: str) -> None:
        self._script = script
        self._subject = subject
        self._refusal = refusal
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", self._script],  # By path, as its package is slow to import.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"TRANSFORMERS_VERBOSITY": "error", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # A server still needs it while it drains after Ctrl-C.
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

    def _failure(self, status: int) -> Exception:
        if status == -signal.SIGALRM:
            return InputError(f"{self._subject} did not finish within {MAX_SECONDS} seconds")
        if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
            return InputError(f"{self._subject} is nested too deeply or needs too much memory")
        return RunError(f"the process for {self._subject} ended with status {status}")

    def call(self, /, **arguments: object) -> str:
        request = json.dumps(arguments, default=str)
        with self._lock:
            if self._process.poll() is not None:
                self._restart()
            line = self._ask(request.encode() + b"\n")
            if not line.endswith(b"\n"):
                status = self._process.wait()
                self._restart()
                raise self._failure(status)
        answer = json.loads(line)
        if "error" in answer:
            raise InputError(f"{self._refusal}: {answer['error']}")
        return answer["text"]


def serve(function: Callable[..., str]) -> None:
    """The process's side: answers each call until the caller has gone."""
    with contextlib.suppress(ValueError, OSError):  # A lower limit may be set already.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # It ends the process, whatever that is doing.
    for line in sys.stdin.buffer:
        signal.alarm(MAX_SECONDS)
        try:
            answer = {"text": function(**json.loads(line))}
        except Exception as error:  # Such input may raise anything.
            answer = {"error": first_line(error)}
        signal.alarm(0)
        print(json.dumps(answer), flush=True)
