"""From a folder's or a hub model's name to files on disk."""

import contextlib
import re
from pathlib import Path

from moe_jax.errors import InputError, first_line, import_extra

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    hub = import_extra("huggingface_hub", "hf")
    # Only the weights take long enough for a progress bar.
    quietly = (
        contextlib.nullcontext
        if revision
        else import_extra("huggingface_hub.utils", "hf").disable_progress_bars
    )
    try:
        with quietly():
            return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub, the network and the disk each raise their own kinds.
        raise InputError(
            f"{name} is no folder, and the Hugging Face hub did not give it: {first_line(error)}"
        ) from None


def find_folder(source: str | Path) -> Path:
    """A local folder as it is. Of a hub model, the folder with its config and tokenizer."""
    path = Path(source).expanduser()
    if source and path.is_dir():
        return path
    if source and path.exists():
        raise InputError(f"{source} is a file; name the model's folder")
    # A mistyped path such as runs/mien should not be sent to the hub.
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source)) or path.parent.exists():
        raise InputError(f"there is no folder {str(source)!r} (a hub name is written OWNER/MODEL)")
    return _download(str(source), _SMALL_FILES)


def fetch(source: str | Path, folder: Path, files: list[str]) -> None:
    """Completes the folder of `find_folder` with `files`, if it is a hub model's."""
    if folder != Path(source).expanduser() and not all((folder / f).exists() for f in files):
        _download(str(source), files, revision=folder.name)
