"""Reads parts of files straight into memory, on a few threads, the urgent ones first."""

import collections
import ctypes
import dataclasses
import errno
import os
import platform
import struct
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from moe_jax.checkpoints.sources import aligned_empty

BLOCK = 4096  # Direct reads need their offset, length and memory aligned to this.
_THREADS = 4
_CHECKED_BYTES = 2 * BLOCK
_QUIET_READS = 2  # A guess begins only while fewer are being read, since it would slow them.
_SYSTEM_CALLS = {"x86_64": (251, 314), "aarch64": (30, 274)}.get(platform.machine())
# The highest that needs no privilege.
_THIS_THREAD = (1, 0)
_BEST_EFFORT_FIRST = 2 << 13


class Span(NamedTuple):
    """Bytes of a file, with enough around them to be aligned."""

    file: Path
    start: int
    needed: int  # From `start`. The file may end within the last block.

    @classmethod
    def around(cls, file: Path, offset: int, size: int) -> Span:
        return cls(file, offset - offset % BLOCK, offset % BLOCK + size)

    @property
    def room(self) -> int:
        return -(-self.needed // BLOCK) * BLOCK


class Target(Protocol):
    """Memory that spans are read into."""

    def fill(self, start: int, span: Span, descriptor: int) -> None:
        """Reads a span of an open file to the place `start`."""

    def read_back(self, start: int, size: int) -> np.ndarray: ...


class HostBuffer(NamedTuple):
    """A `Target` in this process's memory, which is aligned to BLOCK."""

    memory: np.ndarray

    @classmethod
    def new(cls, size: int) -> HostBuffer:
        return cls(aligned_empty((size,), np.uint8, BLOCK))

    def fill(self, start: int, span: Span, descriptor: int) -> None:
        memory = self.memory[start : start + span.room]
        done = 0
        while done < span.needed:
            count = os.preadv(descriptor, [memory[done:].data], span.start + done)
            done += count
            if done < span.needed and (not count or count % BLOCK):
                raise OSError(errno.EIO, "it is shorter than it was", str(span.file))

    def read_back(self, start: int, size: int) -> np.ndarray:
        return self.memory[start : start + size]

    def as_array(self) -> np.ndarray:
        return self.memory


@dataclasses.dataclass(eq=False)
class Job:
    """Spans to read one after another into `target`. `finished` gets it and its error."""

    spans: list[Span]
    target: Target
    finished: Callable[[Job, Exception | None], None]
    made: float = dataclasses.field(default_factory=time.perf_counter)
    begun: float = 0


def _open(path: Path) -> int:
    """Past the page cache, which would hold a second copy, where the file system allows it."""
    try:
        return os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, os.O_RDONLY)


def _fill(target: Target, start: int, span: Span, held: int | None) -> int:
    """Returns a checksum of the span's first bytes."""
    descriptor = _open(span.file) if held is None else held
    try:
        target.fill(start, span, descriptor)
    finally:
        if held is None:
            os.close(descriptor)
    return hash(target.read_back(start, min(span.needed, _CHECKED_BYTES)).tobytes())


def _first_checksum(span: Span, held: int | None) -> int:
    first_bytes = span._replace(needed=min(span.needed, _CHECKED_BYTES))
    return _fill(HostBuffer.new(_CHECKED_BYTES), 0, first_bytes, held)


def _hurry_this_thread() -> None:
    """Raises its I/O priority, and asks for short turns, so that it gets a busy core sooner."""
    if platform.system() != "Linux" or not _SYSTEM_CALLS:
        return
    ioprio_set, sched_setattr = _SYSTEM_CALLS
    call = ctypes.CDLL(None).syscall
    call(ioprio_set, *_THIS_THREAD, _BEST_EFFORT_FIRST)
    # struct sched_attr: size, policy, flags, nice, priority; runtime, deadline and period in ns.
    attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, 100_000, 0, 0)
    call(sched_setattr, 0, attributes, 0)


class Disk:
    def __init__(self, spans: list[Span]) -> None:
        # Held open, so that a checkpoint which is replaced meanwhile cannot mix with this one.
        self._files = {path: _open(path) for path in {span.file for span in spans}}
        for descriptor in self._files.values():  # Once the last thread has ended.
            weakref.finalize(self, os.close, descriptor).atexit = False
        # One that is overwritten in place could, so each span is known by its first bytes.
        self._checksums = {span: _first_checksum(span, self._files[span.file]) for span in spans}
        self._by_name: set[Span] = set()
        self._urgent: collections.deque[Job | None] = collections.deque()
        self._idle: collections.deque[Job] = collections.deque()
        self._changed = threading.Condition()
        self._reading = 0
        for _ in range(_THREADS):
            threading.Thread(target=self._serve, daemon=True).start()

    def renew(self, spans: list[Span]) -> None:
        """Accepts what their files now hold for some spans. Those files are not held open."""
        self._checksums |= {span: _first_checksum(span, None) for span in spans}
        self._by_name.update(spans)

    def add(self, jobs: list[Job], urgent: bool) -> None:
        with self._changed:
            (self._urgent if urgent else self._idle).extend(jobs)
            self._changed.notify(len(jobs))

    def take_back(self) -> list[Job]:
        """The jobs that are not urgent and have not begun. They will not be done."""
        with self._changed:
            jobs = list(self._idle)
            self._idle.clear()
            return jobs

    def close(self) -> None:
        with self._changed:
            self._urgent.extend([None] * _THREADS)
            self._changed.notify_all()

    def _read_span(self, target: Target, start: int, span: Span, held: int | None) -> None:
        if _fill(target, start, span, held) != self._checksums[span]:
            raise OSError(errno.EIO, "it has been overwritten", str(span.file))

    def read_now(self, spans: list[Span], target: Target) -> None:
        """On the caller's thread."""
        start = 0
        for span in spans:
            held = None if span in self._by_name else self._files[span.file]
            try:
                self._read_span(target, start, span, held)
            except OSError:  # A damaged file may have been restored under its name.
                self._read_span(target, start, span, None)
            start += span.room

    def _serve(self) -> None:
        _hurry_this_thread()
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._urgent or (self._idle and self._reading < _QUIET_READS)
                )
                job = (self._urgent or self._idle).popleft()
                self._reading += 1
            if job is None:
                return
            job.begun = time.perf_counter()
            try:
                self.read_now(job.spans, job.target)
            except Exception as error:  # Whatever it is, a kernel may be waiting for the outcome.
                job.finished(job, error)
            else:
                job.finished(job, None)
            with self._changed:
                self._reading -= 1
            del job  # Or an idle thread would keep its cache alive.
