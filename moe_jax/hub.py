"""From a folder's or a hub model's name to files on disk."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from moe_jax.errors import InputError, first_line, import_extra, require
from moe_jax.files import local_path

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"

_SMALL_FILES = [
    *("config.json", "generation_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "*.jinja"),
    *("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"),
]


_SPELLING = "a hub name is written OWNER/MODEL, and a GGUF file's OWNER/MODEL/FILE.gguf"


def model_path(source: str | Path) -> Path:
    require(not str(source).startswith("https:"), f"{source} is a URL; {_SPELLING}")
    return local_path(source)


def split_revision(name: str) -> tuple[str, str | None]:
    """The repository of OWNER/NAME@REVISION, and its branch, tag or commit if one is named."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    hub = import_extra("huggingface_hub", "hf")
    return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))


def _not_given(source: str | Path, error: Exception) -> InputError:
    kind = "file" if ".gguf" in str(source).lower() else "folder"
    return InputError(
        f"{source} is no {kind}, and the Hugging Face hub did not give it: {first_line(error)}"
    )


def find_folder(source: str | Path) -> Path:
    """A local folder as it is. Of a hub model, the folder with its config and tokenizer."""
    path = model_path(source)
    if source and path.is_dir():
        return path
    if source and path.exists():
        raise InputError(f"{source} is a file; name the model's folder, or a .gguf file")
    repository, revision = split_revision(str(source))
    # A mistyped path such as runs/mien should not be sent to the hub.
    if not re.fullmatch(REPOSITORY, repository) or Path(repository).parent.exists():
        raise InputError(f"there is no folder {str(source)!r} ({_SPELLING})")
    hub = import_extra("huggingface_hub", "hf")
    try:
        # Only the weights take long enough for a progress bar.
        with import_extra("huggingface_hub.utils", "hf").disable_progress_bars():
            return _download(repository, revision, _SMALL_FILES)
    except hub.errors.LocalEntryNotFoundError as error:
        # The hub is out of reach. transformers caches only the files that it reads, which will do.
        config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
        if not isinstance(config, str):
            raise _not_given(source, error) from None
        return Path(config).parent
    except Exception as error:  # The hub, the network and the disk each raise their own kinds.
        raise _not_given(source, error) from None


def commit_of(source: str | Path, folder: Path) -> str | None:
    """The commit that `find_folder` gave, if the source is a hub model."""
    return None if folder == Path(source).expanduser() else folder.name


def fetch(source: str | Path, folder: Path, files: list[str]) -> None:
    """Completes the folder of `find_folder` with `files`, if it is a hub model's."""
    commit = commit_of(source, folder)
    if commit and not all((folder / name).exists() for name in files):
        fetch_files(source, split_revision(str(source))[0], commit, files)


def fetch_files(
    source: str | Path, repository: str, revision: str | None, files: list[str]
) -> Path:
    """Returns the folder of the commit. `source` is for messages."""
    try:
        return _download(repository, revision, files)
    except Exception as error:  # As in `find_folder`.
        raise _not_given(source, error) from None


def cached_folder(repository: str, revision: str | None, files: list[str]) -> Path | None:
    """The folder of the commit, if all of those files have been downloaded before."""
    hub = import_extra("huggingface_hub", "hf")
    found = [hub.try_to_load_from_cache(repository, file, revision=revision) for file in files]
    if not all(isinstance(path, str) for path in found):
        return None
    return Path(found[0]).parents[files[0].count("/")]


@contextlib.contextmanager
def reading(
    source: str | Path, repository: str, revision: str | None, file: str
) -> Iterator[BinaryIO]:
    """A file on the hub, of which only what is read is downloaded."""
    hub = import_extra("huggingface_hub", "hf")
    try:
        with hub.HfFileSystem().open(f"{repository}/{file}", "rb", revision=revision) as stream:
            yield stream
    except InputError:
        raise
    except Exception as error:  # As in `find_folder`.
        raise _not_given(source, error) from None
