"""Opens one file of a corpus, and reads its documents with the reader for its format."""

import contextlib
import io
import lzma
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from moe_jax.data import json_records
from moe_jax.data.documents import pieces_of
from moe_jax.data.records import Entry, arrow_entry, fields_to_read
from moe_jax.data.tables import read_table
from moe_jax.errors import InputError, first_line, require

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_CODECS = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".xz": None,
}

_Reader = Callable[[TextIO, Path, str], Iterator[Entry]]


def format_suffix(path: PurePath) -> str:
    """In lower case, the suffix before that of any compression."""
    name = path.stem if path.suffix.lower() in _CODECS else path.name
    return PurePath(name).suffix.lower()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{path} is not UTF-8 text, or has NUL bytes; "
            "convert it, or leave it out with data.exclude"
        ) from None
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None


def _open_text(path: Path) -> TextIO:
    """Unpacks by suffix, drops a byte order mark and reads every kind of line break as \\n."""
    suffix = path.suffix.lower()
    raw = lzma.open(path) if suffix == ".xz" else path.open("rb")  # noqa: SIM115
    codec = _CODECS.get(suffix)
    return io.TextIOWrapper(pa.input_stream(raw, codec) if codec else raw, encoding="utf-8-sig")


def _text_pieces(path: Path) -> Iterator[str]:
    with _reading(path), _open_text(path) as file:
        for piece in pieces_of(file):
            if "\0" in piece:
                raise UnicodeError
            yield piece


def _start_of(path: Path) -> str:
    return next(_text_pieces(path), "")


def _records(reader: _Reader, path: Path, field: str) -> Iterator[Entry]:
    with _reading(path), _open_text(path) as file:
        yield from reader(file, path, field)


def _parquet(path: Path, field: str) -> Iterator[Entry]:
    # With a buffer size, Arrow reads a page at a time rather than a whole row group.
    with _reading(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        columns = fields_to_read(file.schema_arrow.names, field, path)
        batches = file.iter_batches(256, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield arrow_entry(row, field, f"{path} row {number}")


def read_documents_v1(path: Path, field: str, alone: bool) -> Iterable[Entry]:
    """As runs of data version 1 read a file. To them, tables and JSON arrays are plain text."""
    suffix = format_suffix(path)
    if suffix == ".parquet":
        return _parquet(path, field)
    if suffix in (".jsonl", ".ndjson"):
        return _records(json_records.read_lines, path, field)
    if suffix == ".json" and (alone or json_records.is_lines(_start_of(path), field)):
        return _records(json_records.read_lines, path, field)
    return [_text_pieces(path)]


def read_documents(path: Path, field: str, alone: bool) -> Iterable[Entry]:
    """A text file is one document. In the other formats, each record's `field` is one, or else the
    record is a conversation.

    A `.json` file that holds no records is source text, unless it is the corpus `alone`.
    """
    suffix = format_suffix(path)
    if suffix not in RECORD_SUFFIXES:
        return [_text_pieces(path)]
    if suffix == ".parquet":
        return _parquet(path, field)
    start = _start_of(path)
    if suffix in (".csv", ".tsv"):
        return _records(read_table, path, field)
    if json_records.is_array(start):
        return _records(json_records.read_array, path, field)
    is_lines = json_records.is_lines(start, field) or json_records.is_one_record(start, field)
    if suffix != ".json" or is_lines or json_records.begins_long_conversation(start):
        return _records(json_records.read_lines, path, field)
    require(
        not json_records.has_records_within(start, field),
        f"{path} has its records within something else; save just an array of them or one on "
        "each line, or leave the file out with data.exclude",
    )
    return _records(json_records.read_lines, path, field) if alone else [_text_pieces(path)]
