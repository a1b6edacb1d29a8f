"""The documents in JSON Lines, and in a JSON array."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from moe_jax.data.documents import PIECE_CHARS, as_document
from moe_jax.data.records import Entry, as_entry
from moe_jax.errors import InputError, require

MAX_RECORD_CHARS = 1 << 28  # A record is parsed whole.

_DECODER = json.JSONDecoder(strict=False)
_NOT_SPACE = re.compile(r"\S")
_MESSAGES = re.compile(r'\{.{0,200}"(messages|conversations?)"\s*:\s*\[\s*\{\s*"(role|from)"')


def _parse(line: str) -> dict | None:
    try:
        record = _DECODER.decode(line)
    except ValueError, RecursionError:
        return None
    return record if isinstance(record, dict) else None


def read_lines(file: TextIO, path: Path, field: str) -> Iterator[Entry]:
    for number in itertools.count(1):
        line = file.readline(MAX_RECORD_CHARS)
        where = f"{path} line {number}"
        if not line:
            return
        if len(line) == MAX_RECORD_CHARS:
            raise InputError(f"{where} is over the limit of {MAX_RECORD_CHARS:,} characters")
        if line.isspace():
            continue
        record = _parse(line)
        if record is None:
            raise InputError(
                f"{where} is not a JSON object; write one on each line, or one array of them"
            )
        yield as_entry(record, field, where)


class _Scanner:
    """Takes JSON values and punctuation from a file, and holds little more than one value."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._place = 0

    def _read_more(self) -> bool:
        rest = self._text[self._place :]
        more = self._file.read(max(PIECE_CHARS, len(rest)))
        self._text = rest + more
        self._place = 0
        return bool(more)

    def take(self, mark: str) -> bool:
        """Passes white space, and then `mark` if it comes next. The file's end is the mark ""."""
        while not (found := _NOT_SPACE.search(self._text, self._place)):
            self._place = len(self._text)
            if not self._read_more():
                return not mark
        self._place = found.end() if found[0] == mark else found.start()
        return found[0] == mark

    def value(self, where: str) -> object:
        self.take("")
        while True:
            try:
                value, self._place = _DECODER.raw_decode(self._text, self._place)
                return value
            except ValueError, RecursionError:  # It may only be cut short.
                require(
                    len(self._text) - self._place < MAX_RECORD_CHARS,
                    f"{where} is not valid JSON, or is over {MAX_RECORD_CHARS:,} characters",
                )
                if not self._read_more():
                    raise InputError(f"{where} is not valid JSON") from None


def read_array(file: TextIO, path: Path, field: str) -> Iterator[Entry]:
    """Each item is an object, or the text itself."""
    scanner = _Scanner(file)
    scanner.take("[")
    for number in itertools.count(1):
        if scanner.take("]"):
            break
        where = f"{path} item {number}"
        require(number == 1 or scanner.take(","), f"{path} needs , or ] after item {number - 1}")
        if scanner.take("]"):  # A trailing comma can mean nothing else.
            break
        item = scanner.value(where)
        yield as_entry(item, field, where) if isinstance(item, dict) else as_document(item, where)
    require(scanner.take(""), f"{path} goes on after its array; write one object on each line")


def is_array(start: str) -> bool:
    """Whether a file that starts so is an array of objects or strings."""
    return re.match(r'\s*\[\s*[{"]', start) is not None


def is_lines(start: str, field: str) -> bool:
    """Whether a `.json` file that starts so is JSON Lines, as Spark writes them."""
    first, _, rest = start.lstrip().partition("\n")
    if len(first) >= PIECE_CHARS:  # Too long to parse here, so go by its start.
        return first.startswith("{") and f'"{field}"' in first
    record = _parse(first)
    return record is not None and (field in record or bool(rest.strip()))


def is_one_record(start: str, field: str) -> bool:
    """Whether a whole file is one object on one line, with the field in any letter case."""
    record = _parse(start) if "\n" not in start.strip() else None
    return field.lower() in map(str.lower, record or ())


def begins_long_conversation(start: str) -> bool:
    """Whether a file's first line is too long to parse here, and begins as a conversation does."""
    first = start.lstrip().partition("\n")[0]
    return len(first) >= PIECE_CHARS and _MESSAGES.match(first) is not None


def has_records_within(start: str, field: str) -> bool:
    """Whether a file that starts so wraps its texts, as {"data": [{"text": ...}]} or
    {"text": [...]} do."""
    key = re.escape(json.dumps(field, ensure_ascii=False)) + r"\s*:"
    array = re.search(r"\[\s*\{", start)
    in_array = array and re.search(key, start[array.end() :], re.IGNORECASE)
    return bool(in_array or re.search(key + r"\s*[\[{]", start, re.IGNORECASE))
