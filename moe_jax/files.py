"""Our own files: versioned JSON, locks, and writes that survive a kill at any moment."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from moe_jax.errors import InputError, first_line

MAX_JSON_BYTES = 100_000_000  # Also safetensors' own limit for a header.
RUN_LOCK = ".moe-jax.lock"  # Also marks a folder as a run, which is never read as a corpus.


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {MAX_JSON_BYTES:,} bytes")
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object")
    return values


def read_versioned(path: Path, key: str, version: int, command: str) -> dict[str, Any]:
    """One of our own JSON files, which has its format's version under `key`."""
    values = read_json(path)
    if key not in values:
        raise InputError(f"{path} is not what `moe-jax {command}` writes")
    if values[key] != version:
        raise InputError(f"{path} needs a newer moe-jax")
    return values


@contextlib.contextmanager
def locked(path: Path, when_busy: Callable[[], None]) -> Iterator[None]:
    """Holds a lock that ends with the process. If it is taken, calls `when_busy` and waits."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            when_busy()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_new_folder(path: str | Path) -> Path:
    path = Path(path).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not an empty folder; choose another")
    return path


@contextlib.contextmanager
def new_folder(path: str | Path) -> Iterator[Path]:
    """A folder to fill that becomes `path` only once it is whole. Nothing is ever overwritten."""
    path = check_new_folder(path)
    partial = path.with_name(f"{path.name}.partial-{os.getpid()}")
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
