"""The records of a CSV or TSV file."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from moe_jax.data.conversations import read_conversation, spells_messages
from moe_jax.data.records import Entry, as_entry, fields_to_read
from moe_jax.errors import InputError, require

MAX_CELL_CHARS = 1 << 28

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\0"
_QUOTING = "a text with a double quote must be in double quotes, with each of its own doubled"


def _rows(lines: Iterator[str], separator: str, is_spaced: bool = False) -> Iterator[list[str]]:
    # Unless it is strict, one stray quote joins rows or drops characters without a word.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    while True:
        limit = csv.field_size_limit(MAX_CELL_CHARS)  # The limit is the whole process's.
        try:
            row = next(reader, None)
        finally:
            csv.field_size_limit(limit)
        if row is None:
            return
        yield row


def _separator(header: str, field: str) -> str:
    """The one that sets the text's column apart, or else the one that gives most columns."""

    def merit(separator: str) -> tuple[bool, int]:
        names = [name.strip(' "\n').lower() for name in header.split(separator)]
        return field.lower() in names, len(names)

    # In a table of one column, a comma is part of the text.
    return max(_NO_SEPARATOR + _SEPARATORS, key=merit)


def _swallows_rows(text: str, separator: str, columns: int) -> bool:
    """Many TSV files have no quoting. In those, a stray quote would join the rows that follow."""
    if separator != "\t" or "\t" not in text:
        return False
    later_lines = text.split("\n")[1:]
    return bool(later_lines) and all(
        line.count("\t") == columns - 1 > 0 and line[0] != "\t" for line in later_lines
    )


def read_table(file: TextIO, path: Path, field: str) -> Iterator[Entry]:
    lines = iter(lambda: file.readline(MAX_CELL_CHARS), "")
    # Spreadsheets may put empty rows, or a line such as `sep=;`, above the header.
    lines = itertools.dropwhile(re.compile(rf"(sep=.)?[\s{_SEPARATORS}]*").fullmatch, lines)
    header = next(lines, None)
    if header is None:
        return
    separator = _separator(header, field)
    rows = _rows(itertools.chain([header], lines), separator, f"{separator} " in header)
    number = 0  # Of the last row that was read.
    try:
        names = [name.strip() for name in next(rows)]
        number = 1
        wanted = fields_to_read(dict.fromkeys(names), field, path)
        is_text = wanted[0].lower() == field.lower()
        columns = {name: names.index(name) for name in (wanted[:1] if is_text else wanted)}
        for name in columns:
            require(names.count(name) == 1, f"{path} has more than one column {name!r}")
        column = max(columns.values())
        name = names[column]
        named = max(index for index, name in enumerate(names) if name) + 1
        for number, row in enumerate(rows, 2):
            if not "".join(row).strip() or row == names:  # Joined files repeat their header.
                continue
            where = f"{path} row {number}"
            require(column < len(row), f"{where} ends before its column {name!r}")
            # Spare separators at a row's end are harmless only if the text comes last.
            is_too_long = any(row[named:]) or (len(row) > len(names) and column < named - 1)
            require(
                not is_too_long,
                f"{where} has {len(row)} cells, and its header {named}; "
                f"a text with {separator!r} or a line break must be in double quotes",
            )
            require(
                not _swallows_rows(row[column], separator, named),
                f"{where} opens a double quote that seems to take in the next rows; {_QUOTING}",
            )
            if is_text and spells_messages(row[column]):
                record = dict(zip(names, row, strict=False)) | {"messages": row[column]}
                yield read_conversation(record, where)
            else:
                yield as_entry({name: row[own] for name, own in columns.items()}, field, where)
    except csv.Error as error:
        cause = str(error).replace("\t", r"\t")
        raise InputError(f"{path} row {number + 1}: {cause}; {_QUOTING}") from None
