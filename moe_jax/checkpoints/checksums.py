"""A CRC-32 of each file in a run's checkpoint, since its own format would not notice a flipped bit.

The processes of a many-host run each take a share of the files.
"""

import json
import zlib
from collections.abc import Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from moe_jax.files import read_json, replacing

_READ_BYTES = 1 << 20
_READERS = 8


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(_READ_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _file_name(folder: Path, process: int | str) -> str:
    """Orbax's record of the save has its time, so files of an overwritten save do not count."""
    return f"checksums-{_checksum(folder / '_CHECKPOINT_METADATA'):08x}-{process}.json"


def _own_checksums(folder: Path, names: Iterable[str]) -> dict[str, int]:
    process = jax.process_index()
    processes = jax.process_count()
    own = [name for name in names if zlib.crc32(name.encode()) % processes == process]
    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(own, pool.map(_checksum, (folder / name for name in own)), strict=True))


def write_checksums(folder: Path) -> None:
    """Each array is a subfolder, and these are covered."""
    names = (file.relative_to(folder).as_posix() for file in folder.glob("*/*") if file.is_file())
    checksums = _own_checksums(folder, names)
    with replacing(folder / _file_name(folder, jax.process_index())) as file:
        file.write(json.dumps(checksums).encode())


def verify_checksums(folder: Path, arrays: Container[str]) -> None:
    """Raises if a file of these arrays has changed. Checkpoints of format 1 have no checksums."""
    recorded: dict[str, int] = {}
    for file in folder.glob(_file_name(folder, "*")):
        recorded |= read_json(file)
    names = [name for name in recorded if name.partition("/")[0] in arrays]
    for name, checksum in _own_checksums(folder, names).items():
        if checksum != recorded[name]:
            raise ValueError(f"{name} does not match its checksum")
