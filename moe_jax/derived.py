"""The cache on disk, for what is derived from users' files and can be made again."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from moe_jax.errors import RunError
from moe_jax.files import local_path
from moe_jax.locks import locked

log = logging.getLogger(__name__)


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moe-jax"
    return local_path(os.environ.get("MOE_JAX_CACHE") or default)


def name_for(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def stamps(files: Iterable[Path]) -> list:
    """Changes whenever one of the files does."""
    return [(str(file), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]


@contextlib.contextmanager
def deriving(folder: Path, what: str) -> Iterator[None]:
    """Has a folder of the cache to itself, which only its owner can read."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(folder / "lock", lambda: log.info("Another process is writing %s", what)):
            yield
    except OSError as error:
        raise RunError(
            f"cannot write {what} {folder}: {error.strerror}; MOE_JAX_CACHE moves it"
        ) from None
