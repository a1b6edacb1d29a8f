"""Reads the documents in one file, a piece at a time, so that memory does not follow file size."""

import contextlib
import io
import itertools
import json
import lzma
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from moe_jax.errors import InputError, first_line

PIECE_CHARS = 1 << 16
MAX_LINE_CHARS = 1 << 28  # Of JSON Lines, which are parsed whole.

Document = Iterable[str]  # Its text, in pieces that end at line breaks where there are any.

_CODECS = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".xz": None,
}


def _pieces(file: TextIO) -> Iterator[str]:
    while piece := file.read(PIECE_CHARS):
        yield piece + file.readline(PIECE_CHARS)


def as_document(text: Any, where: object) -> Document:
    """A record's text as a document. A null is an empty one."""
    try:
        text = text.decode() if isinstance(text, bytes) else text  # Some writers omit the type.
    except UnicodeError:
        raise InputError(f"{where} is not UTF-8 text") from None
    if text is not None and not isinstance(text, str):
        raise InputError(f"{where}: the text field holds {type(text).__name__}, not a string")
    return _pieces(io.StringIO(text)) if text and len(text) > PIECE_CHARS else [text or ""]


def find_field(names: Iterable[str], wanted: str, where: object) -> str:
    """The field called `wanted`, in any letter case."""
    names = list(names)
    matches = [wanted] if wanted in names else [n for n in names if n.lower() == wanted.lower()]
    if len(matches) != 1:
        raise InputError(f"{where} has no field {wanted!r} (data.text_field); it has {names[:10]}")
    return matches[0]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{path} is not UTF-8 text; convert it, or leave it out with data.exclude"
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
        for piece in _pieces(file):
            if "\0" in piece:
                raise UnicodeError
            yield piece


def _parse(line: str) -> dict | None:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _json_lines(path: Path, field: str) -> Iterator[Document]:
    with _reading(path), _open_text(path) as file:
        for number in itertools.count(1):
            line, where = file.readline(MAX_LINE_CHARS), f"{path} line {number}"
            if not line:
                return
            if len(line) == MAX_LINE_CHARS:
                raise InputError(f"{where} is over the limit of {MAX_LINE_CHARS:,} characters")
            if line.isspace():
                continue
            record = _parse(line)
            if record is None:
                raise InputError(f"{where} is not a JSON object; write one per line, with no array")
            text = record[field if field in record else find_field(record, field, where)]
            if isinstance(text, str) and not text.isascii():
                try:
                    text.encode()
                except UnicodeEncodeError:
                    raise InputError(f"{where} holds half of a \\u surrogate pair") from None
            yield as_document(text, where)


def _parquet(path: Path, field: str) -> Iterator[Document]:
    # With a buffer size, Arrow reads a page at a time rather than a whole row group.
    with _reading(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        column = find_field(file.schema_arrow.names, field, path)
        for rows in file.iter_batches(256, columns=[column], use_threads=False):
            for text in rows.column(0).to_pylist():
                yield as_document(text, path)


def _holds_records(path: Path, field: str) -> bool:
    """Whether a `.json` among other files is JSON Lines, as Spark writes them, or source code."""
    with _reading(path), _open_text(path) as file:
        first, _, rest = next(_pieces(file), "").lstrip().partition("\n")
    if len(first) >= PIECE_CHARS:  # Too long to parse here, so go by its start.
        return first.startswith("{") and f'"{field}"' in first
    record = _parse(first)
    return record is not None and (field in record or bool(rest.strip()))


def read_documents(path: Path, field: str, alone: bool) -> Iterable[Document]:
    """A text file is one document. In the other formats, each record's `field` is one."""
    suffix = Path(path.stem if path.suffix.lower() in _CODECS else path.name).suffix.lower()
    if suffix == ".parquet":
        return _parquet(path, field)
    if suffix in (".jsonl", ".ndjson") or (
        suffix == ".json" and (alone or _holds_records(path, field))
    ):
        return _json_lines(path, field)
    return [_text_pieces(path)]
