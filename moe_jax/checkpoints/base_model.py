"""How a LoRA run knows the model that it adapts, whose weights it does not hold itself."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.derived import cache_root, deriving, name_for, stamps
from moe_jax.files import replacing

log = logging.getLogger(__name__)

_READERS = 8


class BaseModel(NamedTuple):
    name: str  # An absolute path, or a hub name with its commit.
    step: int | None  # If it is a run.
    digest: str


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def files_digest(checkpoint: Checkpoint) -> str:
    """SHA-256 of its weights' files. They are read again only once their sizes or times change."""
    files = [file.resolve() for file in checkpoint.files]
    folder = cache_root() / "digests"
    known = folder / name_for(stamps(files))
    with deriving(folder, "the checksums of base models"):
        if not known.is_file():
            log.info("Taking the checksum of %s", checkpoint.name)
            with ThreadPoolExecutor(_READERS) as pool:
                digests = "".join(pool.map(_file_digest, files))
            with replacing(known) as file:
                file.write(hashlib.sha256(digests.encode()).hexdigest().encode())
        return known.read_text()
