"""Finds the documents that `data.path` names, grouped into domains."""

import collections
import fnmatch
import logging
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_jax.config import DataConfig
from moe_jax.data.readers import Document, as_document, find_field, read_documents
from moe_jax.derived import stamps
from moe_jax.errors import InputError, first_line, import_extra
from moe_jax.files import RUN_LOCK

log = logging.getLogger(__name__)

_NOT_TEXT = """
    .png .jpg .jpeg .gif .bmp .ico .icns .tif .tiff .webp .psd .ttf .otf .woff .woff2 .eot
    .mp3 .wav .flac .ogg .mp4 .mov .avi .mkv .webm .pdf .doc .docx .xls .xlsx .ppt .pptx .odt .epub
    .zip .tar .tgz .7z .rar .whl .jar .tar.gz .tar.bz2 .tar.xz .tar.zst
    .class .pyc .pyd .so .dll .dylib .exe .o .a .wasm .mo .bin .db .sqlite
    .pkl .npy .npz .pt .pth .safetensors .onnx .h5
"""
_NOT_TEXT_SUFFIXES = tuple(_NOT_TEXT.split())
_NOT_LIBRARY = ("test", "tests", "idle_test", "site-packages", "dist-packages", "pydoc_data")


class Source(NamedTuple):
    name: str  # Which corpus this is, wherever it was named from.
    stamp: Any  # A cheap value that changes when its text does.
    domains: dict[str, Iterable[Document]]  # Read lazily, and once.


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _matches(path: str, pattern: str) -> bool:
    pattern = os.path.normpath(pattern)
    return path == pattern or fnmatch.fnmatchcase(path, pattern)


def _walk(root: Path, exclude: tuple[str, ...], must_match: bool) -> Iterator[Path]:
    """The files below `root` in a fixed order, without hidden ones, excluded ones and runs."""

    def fail(error: OSError) -> None:
        raise error

    seen, unused = set(), set(exclude)
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        relative, real = Path(folder).relative_to(root), os.path.realpath(folder)
        if real in seen or RUN_LOCK in names:
            subfolders.clear()
            continue
        seen.add(real)

        def wanted(name: str, relative: Path = relative) -> bool:
            forms = (name, (relative / name).as_posix())
            excluded = {p for p in exclude for form in forms if _matches(form, p)}
            unused.difference_update(excluded)
            return not (excluded or name.startswith(".") or name in ("__pycache__", "__MACOSX"))

        subfolders[:] = sorted(filter(wanted, subfolders))
        yield from (Path(folder, name) for name in sorted(filter(wanted, names)))
    if unused and must_match:
        raise InputError(f"data.exclude {min(unused)!r} matches no name or path within {root}")


def _documents(files: list[Path], field: str, alone: bool = False) -> Iterator[Document]:
    for file in files:
        yield from read_documents(file, field, alone)


def _folder(root: Path, config: DataConfig) -> Source:
    files: dict[str, list[Path]] = collections.defaultdict(list)
    skipped = []
    for file in _walk(root, config.exclude, must_match=True):
        if file.name.lower().endswith(_NOT_TEXT_SUFFIXES) or (file.exists() and not file.is_file()):
            skipped.append(file.name)
        else:
            top, *below = file.relative_to(root).parts
            files[_printable(top if below else root.name)].append(file)
    if skipped:
        log.info("Left out %d files that are not text, such as %s", len(skipped), skipped[0])
    domains: dict = {name: _documents(group, config.text_field) for name, group in files.items()}
    return Source(str(root), [stamps(group) for group in files.values()], domains)


def _standard_library(config: DataConfig) -> Source:
    from pydoc_data.topics import topics

    root = Path(sysconfig.get_path("stdlib"))
    # The build's settings are no code to learn from, and they name this machine's paths.
    exclude = (*_NOT_LIBRARY, "config-*", "_sysconfigdata*", *config.exclude)
    files = [file for file in _walk(root, exclude, must_match=False) if file.suffix == ".py"]
    domains: dict = {"code": _documents(files, ""), "prose": ([topics[t]] for t in sorted(topics))}
    return Source(f"python:{root}", (sys.version, stamps(files)), domains)


def _hugging_face(config: DataConfig) -> Source:
    datasets = import_extra("datasets", "hf")
    name, subset, split = [*config.path.removeprefix("hf:").split(":"), "", ""][:3]
    name = os.path.expanduser(name)
    try:
        if _is_saved_dataset(Path(name)):
            dataset = datasets.load_from_disk(name)
            if isinstance(dataset, dict):
                log.info("Reading the %s split of %s", split or "train", name)
                dataset = dataset[split or "train"]
        else:
            log.info("Reading the %s split of %s", split or "train", name)
            dataset = datasets.load_dataset(name, subset or None, split=split or "train")
    except Exception as error:  # The hub, the network and each file format raise their own kinds.
        raise InputError(f"cannot load the dataset {config.path}: {first_line(error)}") from None
    column = find_field(dataset.column_names, config.text_field, config.path)
    batches = dataset.select_columns(column).iter(256)
    documents = (as_document(text, config.path) for batch in batches for text in batch[column])
    return Source(config.path, dataset._fingerprint, {Path(name).name: documents})


def _is_saved_dataset(folder: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    is_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_split or (folder / "dataset_dict.json").is_file()


def find_source(config: DataConfig) -> Source:
    if not config.path:
        return _standard_library(config)
    path = Path(os.path.abspath(os.path.expanduser(config.path)))
    try:
        if config.path.startswith("hf:") or _is_saved_dataset(path):
            return _hugging_face(config)
        if path.is_dir():
            return _folder(path, config)
        if path.is_file():
            documents = _documents([path], config.text_field, alone=True)
            return Source(str(path), stamps([path]), {_printable(path.stem): documents})
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    raise InputError(
        f"data.path {config.path} is no file or folder (a Hugging Face dataset is written hf:NAME)"
    )
