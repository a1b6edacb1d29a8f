"""Locks between processes, which end with their process. They also work without `flock`."""

import contextlib
import errno
import fcntl
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

log = logging.getLogger(__name__)

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # As Lustre and NFS may answer.
_LEASE_SECONDS = 30.0


def flock(descriptor: int, operation: int) -> bool:
    """As `fcntl.flock`, but returns False on a file system that has no such locks."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno in _NO_FLOCK:
            return False
        raise
    return True


@contextlib.contextmanager
def _leased(path: Path, when_busy: Callable[[], None]) -> Iterator[None]:
    """A marker file that its holder keeps renewing, so that a dead holder's marker expires."""
    import filelock  # Slow, and seldom needed.

    lease = filelock.SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS)
    if os.path.exists(lease.lock_file):
        log.info("Waiting up to %.0f s to see whether %s is still held", 1.2 * _LEASE_SECONDS, path)
    try:
        lease.acquire(timeout=1.2 * _LEASE_SECONDS)
    except filelock.Timeout:
        when_busy()
        lease.acquire()
    try:
        yield
    finally:
        lease.release()


@contextlib.contextmanager
def locked(path: Path, when_busy: Callable[[], None]) -> Iterator[None]:
    """Holds the lock of a file, which it makes. If it is taken, calls `when_busy` and waits."""
    with contextlib.ExitStack() as stack:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        stack.callback(os.close, descriptor)
        try:
            has_lock = flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            when_busy()
            has_lock = flock(descriptor, fcntl.LOCK_EX)
        if not has_lock:
            stack.enter_context(_leased(path, when_busy))
        yield
