"""Google Cloud Storage. What is read from a bucket is first copied into the cache on disk."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from moe_jax.derived import cache_root, deriving, name_for
from moe_jax.errors import InputError, RunError, first_line, import_extra, require
from moe_jax.files import Json, replacing
from moe_jax.units import size_text

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

log = logging.getLogger(__name__)

_SCHEME = "gs://"
_NOTICEABLE_BYTES = 10**8


def is_bucket(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and os.fspath(path).startswith(_SCHEME)


@contextlib.contextmanager
def storage(url: str) -> Iterator[AbstractFileSystem]:
    """The file system, whose errors then name the URL."""
    # Other processes write there too, so no listing is remembered.
    files = import_extra("gcsfs", "gcs").GCSFileSystem(use_listings_cache=False)
    try:
        yield files
    except InputError, RunError:
        raise
    except Exception as error:  # The network, the credentials and the service have their own kinds.
        cause = "it does not exist" if isinstance(error, FileNotFoundError) else first_line(error)
        raise RunError(f"cannot use {url}: {cause}") from None


def objects_in(url: str) -> dict[str, Json]:
    """Each object below a folder, by its path within that. A single object has the path ""."""
    root = url.removeprefix(_SCHEME).rstrip("/")
    with storage(url) as files:
        found = files.find(root, detail=True)
    within = {
        name.removeprefix(root).removeprefix("/"): own
        for name, own in found.items()
        if (name == root or name.startswith(f"{root}/")) and not name.endswith("/")
    }
    for name in within:
        path = PurePosixPath(name)
        require(
            ".." not in path.parts and not path.is_absolute(),
            f"{url} has an object {name!r}, which no file can be called",
        )
    return within


def download(url: str, names: list[str], folder: Path) -> None:
    targets = [folder / name for name in names]
    for target in targets:
        target.parent.mkdir(parents=True, exist_ok=True)
    sources = [f"{url.rstrip('/')}/{name}".rstrip("/") for name in names]
    if names:
        with storage(url) as files:
            files.get(sources, list(map(str, targets)))


def local_copy(url: str, choose: Callable[[list[str]], list[str]] = list) -> Path:
    """The object or folder on disk. Of a folder's objects, `choose` picks those that are needed."""
    url = url.rstrip("/")
    objects = objects_in(url)
    require(objects, f"there is nothing at {url}")
    home = cache_root() / "buckets" / name_for(url)
    copy = home / "files" / PurePosixPath(url).name
    index = home / "generations.json"
    generations = {name: [own.get("generation"), own["size"]] for name, own in objects.items()}
    with deriving(home, "the copy of a bucket"):
        known = json.loads(index.read_bytes()) if index.is_file() else {}
        known = {name: own for name, own in known.items() if generations.get(name) == own}
        for file in list(copy.rglob("*")):
            if file.is_file() and file.relative_to(copy).as_posix() not in known:
                file.unlink()
        for folder in sorted(filter(Path.is_dir, copy.rglob("*")), reverse=True):
            with contextlib.suppress(OSError):  # Only an empty one goes.
                folder.rmdir()
        missing = [n for n in choose(list(objects)) if n not in known or not (copy / n).is_file()]
        if (size := sum(objects[name]["size"] for name in missing)) > _NOTICEABLE_BYTES:
            log.info("Copying %s from %s", size_text(size), url)
        download(url, missing, copy)
        with replacing(index) as stream:
            stream.write(json.dumps(known | {name: generations[name] for name in missing}).encode())
    return copy
