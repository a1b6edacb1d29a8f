"""Tells a folder's training files from its validation and test files, by the words in their names
that Hugging Face's `datasets` goes by."""

import collections
import enum
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from moe_jax.data.readers import RECORD_SUFFIXES, format_suffix
from moe_jax.errors import require


class Split(enum.IntEnum):
    """Where a path's names disagree, the last of these wins, so that held-out text stays so."""

    NONE = 0
    TRAIN = 1
    VALIDATION = 2
    TEST = 3
    UNUSED = 4  # Beside a data set's splits, and in none of them.


_WORDS = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), Split.VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), Split.TEST),
}
_WORD = re.compile("[^-._ 0123456789]+")
_TEXT_SUFFIXES = (".txt", ".text", ".raw", ".tokens", "")
_CODE = """
    .py .ipynb .sh .bat .slurm .c .h .cc .cpp .cu .rs .go .java .js .ts .rb .pl .lua .r .jl .m
    .yaml .yml .toml .cfg .ini .log
"""
_CODE_SUFFIXES = tuple(_CODE.split())
_ABOUT_THE_DATA = ("readme", "license", "dataset_info", "dataset_infos", "config")


class _Name(NamedTuple):
    """A file or folder with a split's word in its name."""

    path: PurePath
    split: Split
    other_words: tuple[str, ...]
    is_sure: bool  # Whether it is a split even with no other split beside it.


def _read_name(path: PurePath, is_folder: bool) -> _Name | None:
    suffix = "" if is_folder else format_suffix(path)
    stem = path.name.lower().rpartition(suffix)[0] if suffix else path.name.lower()
    words = _WORD.findall(stem)
    split = max((_WORDS.get(word, Split.NONE) for word in words), default=Split.NONE)
    if split == Split.NONE or suffix in _CODE_SUFFIXES:
        return None
    others = tuple(word for word in words if word not in (*_WORDS, "of"))
    is_sure = suffix in RECORD_SUFFIXES or (suffix in _TEXT_SUFFIXES and not others)
    return _Name(path, split, others, is_sure)


def _real_splits(siblings: list[_Name]) -> Iterator[_Name]:
    """`blood-test.txt` is no split, unless a file such as `blood-train.txt` lies beside it."""
    splits_with: dict[tuple[str, ...], set[Split]] = collections.defaultdict(set)
    for name in siblings:
        splits_with[name.other_words].add(name.split)
    for name in siblings:
        if name.is_sure or (splits_with[name.other_words] | splits_with[()]) - {name.split}:
            yield name


def without_split(name: str) -> str:
    """A folder's name less the split's: `web_train` gives `web`, and `train` gives nothing."""
    rest = _WORD.sub(lambda word: "" if word[0].lower() in _WORDS else word[0], name)
    return rest.strip("-._ ") if rest != name else name


def find_splits(files: list[PurePath], skip_top_folders: bool = False) -> dict[PurePath, Split]:
    """The split of each relative path. All are NONE unless some are held out.

    A source file such as `test_model.py` is no split, and nor is a `test` folder of such files,
    unless a `train` folder lies beside it.
    """
    folders = {
        parent for folder in {f.parent for f in files} for parent in (folder, *folder.parents)
    }
    if skip_top_folders:
        folders = {folder for folder in folders if len(folder.parts) > 1}
    siblings = collections.defaultdict(list)
    for entry in (*files, *folders):
        if name := _read_name(entry, is_folder=entry in folders):
            siblings[entry.parent].append(name)
    within = {folder: list(_real_splits(names)) for folder, names in siblings.items()}
    named = {name.path: name.split for names in within.values() for name in names}
    found = dict.fromkeys(files, Split.NONE)
    if max(named.values(), default=Split.NONE) <= Split.TRAIN:
        return found

    data_sets = {
        folder for folder, names in within.items() if {name.split for name in names} > {Split.TRAIN}
    }
    strays: collections.Counter[PurePath] = collections.Counter()
    for file in files:
        is_data = file in named or format_suffix(file) in (*RECORD_SUFFIXES, *_TEXT_SUFFIXES)
        entries = (e for e in (file, *file.parents) if is_data or e.parent in data_sets)
        found[file] = max((named.get(entry, Split.NONE) for entry in entries), default=Split.NONE)
        if file.parent in data_sets and file not in named:
            found[file] = Split.UNUSED  # It may well hold all of the splits together.
            strays[file.parent] += file.stem.lower() not in _ABOUT_THE_DATA
    for folder, count in strays.items():
        example = min(name.path for name in within[folder] if name.split != Split.TRAIN)
        require(
            count <= len(within[folder]),
            f"{example} is named like a held-out split, but most files beside it are in no split; "
            "set data.splits=false to use them all, or leave some out with data.exclude",
        )
    return found
