"""Finds the documents that `data.path` names, grouped into domains."""

import collections
import contextlib
import dataclasses
import fnmatch
import functools
import hashlib
import itertools
import logging
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from moe_jax.buckets import is_bucket, local_copy
from moe_jax.config import DataConfig
from moe_jax.data.conversations import Conversation
from moe_jax.data.readers import read_documents, read_documents_v1
from moe_jax.data.records import Entry, arrow_entry, fields_to_read
from moe_jax.data.splits import Split, find_splits, without_split
from moe_jax.derived import stamps
from moe_jax.errors import InputError, first_line, import_extra, require
from moe_jax.files import RUN_LOCK, SWEEP_LOCK, local_path

log = logging.getLogger(__name__)

DATA_VERSION = 2  # Of the way from files to a run's rows. A run keeps the one that it began with.

# Training leaves held-out splits aside. Scoring makes each split a domain. To tenants, a top-level
# folder is a tenant even if it is called `dev`.
Purpose = Literal["training", "scoring", "tenants"]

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
    stamp: object  # A cheap value that changes when its text does.
    domains: dict[str, Iterable[Entry]]  # Read lazily, and once.
    validation: dict[str, Iterable[Entry]]  # By domain, the validation splits.


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _matches(path: str, pattern: str) -> bool:
    pattern = os.path.normpath(pattern)
    return path == pattern or fnmatch.fnmatchcase(path, pattern)


def _walk(root: Path, exclude: tuple[str, ...], must_match: bool) -> Iterator[Path]:
    """The files below `root` in a fixed order, without hidden ones, excluded ones and runs."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    unused = set(exclude)
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        relative = Path(folder).relative_to(root)
        real = os.path.realpath(folder)
        is_output = RUN_LOCK in names or SWEEP_LOCK in names
        if is_output:
            log.info("Left out %s, which is a run or a sweep", folder)
        if real in seen or is_output:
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


def _documents(files: list[Path], field: str, version: int, alone: bool = False) -> Iterator[Entry]:
    read = read_documents_v1 if version == 1 else read_documents
    for file in files:
        yield from read(file, field, alone)


def _text_files(root: Path, exclude: tuple[str, ...]) -> list[PurePath]:
    files: list[PurePath] = []
    skipped = []
    for file in _walk(root, exclude, must_match=True):
        if file.name.lower().endswith(_NOT_TEXT_SUFFIXES) or (file.exists() and not file.is_file()):
            skipped.append(file.name)
        else:
            files.append(file.relative_to(root))
    if skipped:
        log.info("Left out %d files that are not text, such as %s", len(skipped), skipped[0])
    return files


def _domain_of(file: PurePath, split: Split, purpose: Purpose) -> str:
    """The name of its top-level folder less any split's, or nothing if it has no such folder."""
    folders = file.parts[:-1]
    if split != Split.NONE and purpose != "tenants":
        folders = tuple(map(without_split, folders))
    return next(filter(None, folders), "")


def _log_splits(splits: dict[PurePath, Split], purpose: Purpose) -> None:
    if not any(splits.values()):
        return
    use = "Each is scored as a domain" if purpose == "scoring" else "Only train is learned from"
    log.info("Found splits. %s. (data.splits=false reads all files alike.)", use)
    for split in Split:
        names = [str(file) for file, own in splits.items() if own == split]
        more = f" and {len(names) - 3:,} more" if names[3:] else ""
        if names and split != Split.NONE and not (split == Split.UNUSED and purpose == "scoring"):
            log.info("  %s: %s%s", split.name.lower(), ", ".join(names[:3]), more)


def _first_piece(entry: Entry) -> tuple[str, Entry]:
    """What it is known by, and all of it again."""
    if isinstance(entry, Conversation):
        return entry.text, entry
    pieces = iter(entry)
    first = next(pieces, "")
    return first, itertools.chain([first], pieces)


def _digest(first_piece: str) -> bytes:
    return hashlib.blake2b(first_piece.encode(), digest_size=12).digest()


def _digests(files: list[Path], field: str) -> set[bytes]:
    digests: set[bytes] = set()
    for file in files:
        with contextlib.suppress(InputError):  # A test split may have other fields.
            documents = read_documents(file, field, alone=False)
            digests.update(_digest(_first_piece(document)[0]) for document in documents)
    return digests


def _without_copies(
    documents: Iterable[Entry], held_out: Callable[[], set[bytes]]
) -> Iterator[Entry]:
    """Leaves out those that a held-out split has too. A long one is known by its first piece."""
    copies = 0
    for first, document in map(_first_piece, documents):
        if first and _digest(first) in held_out():
            copies += 1
        else:
            yield document
    if copies:
        log.info("Left out %s documents that a held-out split has too", f"{copies:,}")


def _folder(root: Path, config: DataConfig, purpose: Purpose, version: int) -> Source:
    files = _text_files(root, config.exclude)
    splits = dict.fromkeys(files, Split.NONE)
    if config.splits and version > 1:
        splits = find_splits(files, skip_top_folders=purpose == "tenants")
    _log_splits(splits, purpose)
    used = collections.defaultdict(list)
    validation = collections.defaultdict(list)
    held_out = []
    for file, split in splits.items():
        name = _domain_of(file, split, purpose)
        if purpose == "scoring" and split in (Split.TRAIN, Split.VALIDATION, Split.TEST):
            name = f"{name}/{split.name.lower()}".removeprefix("/")
        name = _printable(name or root.name)
        if purpose == "scoring" or split in (Split.NONE, Split.TRAIN):
            used[name].append(root / file)
        elif split != Split.UNUSED:
            held_out.append(root / file)
            if split == Split.VALIDATION:
                validation[name].append(root / file)
    require(
        used or not files,
        f"every file in {root} is named like a held-out split; data.splits=false uses them",
    )

    def read(groups: dict[str, list[Path]]) -> dict[str, Iterable[Entry]]:
        return {name: _documents(own, config.text_field, version) for name, own in groups.items()}

    domains = read(used)
    if held_out:
        digests = functools.cache(lambda: _digests(held_out, config.text_field))
        domains = {name: _without_copies(own, digests) for name, own in domains.items()}
    stamp = [stamps(group) for group in (*used.values(), held_out)]
    return Source(str(root), stamp, domains, read(validation))


def _standard_library(config: DataConfig) -> Source:
    from pydoc_data.topics import topics

    root = Path(sysconfig.get_path("stdlib"))
    # The build's settings are no code to learn from, and they name this machine's paths.
    exclude = (*_NOT_LIBRARY, "config-*", "_sysconfigdata*", *config.exclude)
    files = [file for file in _walk(root, exclude, must_match=False) if file.suffix == ".py"]
    domains: dict[str, Iterable[Entry]] = {
        "code": _documents(files, "", DATA_VERSION),
        "prose": ([topics[name]] for name in sorted(topics)),
    }
    return Source(f"python:{root}", (sys.version, stamps(files)), domains, {})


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
    columns = fields_to_read(dataset.column_names, config.text_field, config.path)
    tables = dataset.select_columns(columns).with_format("arrow").iter(256)
    rows = enumerate((row for table in tables for row in table.to_pylist()), 1)
    documents = (arrow_entry(row, config.text_field, f"{config.path} row {n}") for n, row in rows)
    return Source(config.path, dataset._fingerprint, {Path(name).name: documents}, {})


def _is_saved_dataset(folder: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    is_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_split or (folder / "dataset_dict.json").is_file()


def find_source(
    config: DataConfig, purpose: Purpose = "training", version: int = DATA_VERSION
) -> Source:
    if not config.path:
        return _standard_library(config)
    if config.path.startswith("hf:"):
        return _hugging_face(config)
    if is_bucket(config.path):
        config = dataclasses.replace(config, path=str(local_copy(config.path)))
    path = Path(os.path.abspath(local_path(config.path)))
    try:
        if _is_saved_dataset(path):
            return _hugging_face(config)
        if path.is_dir():
            return _folder(path, config, purpose, version)
        if path.is_file():
            documents = _documents([path], config.text_field, version, alone=True)
            return Source(str(path), stamps([path]), {_printable(path.stem): documents}, {})
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    raise InputError(
        f"data.path {config.path} is no file or folder (a Hugging Face dataset is written hf:NAME)"
    )
