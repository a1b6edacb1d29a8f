"""Finds a GGUF model's files, on this machine or on the hub, and reads their headers."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from moe_jax import hub
from moe_jax.derived import stamps
from moe_jax.errors import InputError, require
from moe_jax.files import is_gguf, local_path
from moe_jax.gguf_header import Header, all_parts, read_header


class GgufFiles(NamedTuple):
    headers: dict[Path, Header]  # By file. The first has the metadata.
    commit: str | None = None  # If it is from the hub.
    is_local: bool = True  # Otherwise only the headers have been downloaded.


def names_gguf(source: str | Path) -> bool:
    is_named_so = is_gguf(source) or is_gguf(hub.split_revision(str(source))[0])
    return is_named_so and not hub.model_path(source).is_dir()


@functools.lru_cache(4)  # A model and its tokenizer are read one after the other.
def _cached_header(path: Path, _stamp: str) -> Header:
    with path.open("rb") as file:
        return read_header(file, str(path))


def _local(path: Path) -> dict[Path, Header]:
    parts = [path.with_name(name) for name in all_parts(path.name)]
    for part in parts:
        require(part.is_file(), f"there is no file {part}")
    return {part: _cached_header(part, str(stamps([part]))) for part in parts}


def find_gguf(source: str | Path, download: bool = True) -> GgufFiles:
    """Of a path, or of OWNER/NAME/FILE[@REVISION]. Without `download`, a hub model's files need
    not exist."""
    path = local_path(source)
    name, revision = hub.split_revision(str(source))
    on_hub = re.fullmatch(rf"({hub.REPOSITORY})/(.+)", name)
    # A mistyped path such as models/granite/q4.gguf should not be sent to the hub.
    if path.exists() or not on_hub or Path(Path(name).parts[0]).exists():
        return GgufFiles(_local(path))
    repository, file = on_hub.groups()
    parts = all_parts(file)
    folder: Path | None
    if download:
        folder = hub.fetch_files(source, repository, revision, parts)
    else:
        folder = hub.cached_folder(repository, revision, parts)
    if folder is None:
        headers = {}
        for part in parts:
            with hub.reading(source, repository, revision, part) as stream:
                headers[Path(part)] = read_header(stream, str(source))
        return GgufFiles(headers, is_local=False)
    if not (folder / file).exists():
        raise InputError(f"{repository} on the Hugging Face hub has no file {file}")
    return GgufFiles(_local(folder / file), folder.name)
