"""Our own files and folders: versioned JSON, and writes that survive a kill at any moment."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from moe_jax.errors import InputError, RunError, first_line, require

MAX_JSON_BYTES = 100_000_000  # Also safetensors' own limit for a header.

Json = dict[str, Any]  # A JSON object, whose values are checked where they are used.

# These also mark a folder as a run or a sweep, which is never read as a corpus.
RUN_LOCK = ".moe-jax.lock"
SWEEP_LOCK = ".moe-jax-sweep.lock"


def local_path(path: str | Path) -> Path:
    """Refuses a URL, which would otherwise become a local folder with a name such as `gs:`."""
    require(
        not re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)),
        f"{path} is a URL, and this must be a local path; mount the bucket as a folder",
    )
    return Path(path).expanduser()


def visible_files(folder: Path) -> list[str]:
    """The names in a folder, without those that file managers and file systems put there."""
    names = os.listdir(folder) if folder.is_dir() else []
    litter = ("lost+found", "Thumbs.db", "desktop.ini")
    return sorted(name for name in names if not name.startswith(".") and name not in litter)


def read_json(path: Path) -> Json:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {MAX_JSON_BYTES:,} bytes")
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object")
    return values


def read_versioned(path: Path, key: str, version: int, command: str) -> Json:
    """One of our own JSON files, which has its format's version under `key`."""
    values = read_json(path)
    if key not in values:
        raise InputError(f"{path} is not what `moe-jax {command}` writes")
    if values[key] != version:
        raise InputError(f"{path} needs a newer moe-jax")
    return values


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


def is_gguf(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".gguf"


def check_new_file(path: str | Path) -> Path:
    path = local_path(path).resolve()
    require(not path.exists(), f"{path} already exists; choose another name")
    return path


def check_new_folder(path: str | Path) -> Path:
    path = local_path(path).resolve()
    if path.is_file() or visible_files(path):
        raise InputError(f"{path} already exists and is not an empty folder; choose another")
    return path


def _sync(path: Path) -> None:
    """Waits until a file, or a folder's names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot do it for a folder.
            raise
    finally:
        os.close(descriptor)


def _move_into(path: Path, finished: Path) -> None:
    if not path.exists():
        finished.rename(path)
        return
    # Readers know a model by its config.json, so that comes last.
    names = sorted(os.listdir(finished), key=lambda name: name == "config.json")
    for name in names:
        if os.path.lexists(path / name):
            raise FileExistsError(f"{name} has appeared there meanwhile")
    for name in names:
        (finished / name).rename(path / name)
    finished.rmdir()


@contextlib.contextmanager
def new_folder(path: str | Path) -> Iterator[Path]:
    """A folder to fill, whose files reach `path` once all are whole. Nothing is overwritten."""
    path = check_new_folder(path)
    # A folder that exists may be a mount point, which no rename can replace or enter from outside.
    parent = path if path.exists() else path.parent
    partial = parent / f".{path.name[:100]}.partial-{secrets.token_hex(4)}"
    partial.mkdir(parents=True)
    try:
        yield partial
        for own in (*partial.rglob("*"), partial):
            _sync(own)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    try:
        _move_into(path, partial)
        _sync(parent)
    except OSError as error:
        raise RunError(
            f"cannot move the result to {path}: {first_line(error)}. It is kept in {partial}"
        ) from None
