"""Tells a folder's training files from its validation and test files, by the words in their names
that Hugging Face's `datasets` goes by."""

import collections
import enum
import re
from pathlib import PurePath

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
_SEPARATORS = "-._ 0123456789"
_WORD = re.compile(f"[^{_SEPARATORS}]+")
_DATA_SUFFIXES = (*RECORD_SUFFIXES, ".txt", ".text", ".raw", ".tokens", "")
_ABOUT_THE_DATA = ("readme", "license", "dataset_info", "dataset_infos", "config")


def _named_split(name: str) -> Split:
    words = _WORD.findall(name.lower())
    return max((_WORDS.get(word, Split.NONE) for word in words), default=Split.NONE)


def without_split(name: str) -> str:
    """A folder's name less the split's: `web_train` gives `web`, and `train` gives nothing."""
    rest = _WORD.sub(lambda word: "" if word[0].lower() in _WORDS else word[0], name)
    return rest.strip("-._ ") if rest != name else name


def find_splits(files: list[PurePath], skip_top_folders: bool = False) -> dict[PurePath, Split]:
    """The split of each relative path. All are NONE unless some are held out.

    A source file such as `test_model.py` is no split, and nor is a `test` folder of such files,
    unless a `train` folder lies beside it.
    """
    data = {file for file in files if format_suffix(file) in _DATA_SUFFIXES}
    folders = {
        parent for folder in {f.parent for f in files} for parent in (folder, *folder.parents)
    }
    if skip_top_folders:
        folders = {folder for folder in folders if len(folder.parts) > 1}
    named = {entry: split for entry in data | folders if (split := _named_split(entry.name))}
    within = collections.defaultdict(list)
    for entry, split in named.items():
        within[entry.parent].append(split)
    data_sets = {
        folder for folder, splits in within.items() if min(splits) == Split.TRAIN != max(splits)
    }

    found = dict.fromkeys(files, Split.NONE)
    if max(named.values(), default=Split.NONE) <= Split.TRAIN:
        return found
    strays: collections.Counter[PurePath] = collections.Counter()
    for file in files:
        entries = (e for e in (file, *file.parents) if file in data or e.parent in data_sets)
        found[file] = max((named.get(entry, Split.NONE) for entry in entries), default=Split.NONE)
        if file.parent in data_sets and file not in named:
            found[file] = Split.UNUSED  # It may well hold all of the splits together.
            strays[file.parent] += file.stem.lower() not in _ABOUT_THE_DATA
    for folder, count in strays.items():
        example = min(e for e in named if e.parent == folder and named[e] != Split.TRAIN)
        require(
            count <= len(within[folder]),
            f"{example} is named like a held-out split, but most files beside it are in no split; "
            "set data.splits=false to use them all, or leave some out with data.exclude",
        )
    return found
