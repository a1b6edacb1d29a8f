"""Tokenises a corpus once, into a memory-mapped cache, and holds out documents for validation."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from moe_jax.config import DataConfig
from moe_jax.data.readers import Document
from moe_jax.data.sources import Source, find_source
from moe_jax.data.tokenizers import Tokenizer
from moe_jax.derived import cache_root, deriving, name_for
from moe_jax.errors import InputError
from moe_jax.files import replacing

log = logging.getLogger(__name__)

CACHE_VERSION = 1
_GROUP_CHARS, _GROUP_PIECES = 1 << 20, 4096  # How much goes to the tokenizer at once.
_SHARE_TOLERANCE = 4  # How many times off the held-out share may be, to keep documents whole.
_SEARCH_TOKENS = 1 << 22
_REPORT_SECONDS = 10


class Domain(NamedTuple):
    """tokens[start:boundary] are for training and tokens[boundary:end] for validation."""

    name: str
    start: int
    boundary: int
    end: int


class Corpus(NamedTuple):
    tokens: np.ndarray  # Memory-mapped. Each document ends with the tokenizer's separator.
    domains: list[Domain]
    digest: str  # Of the tokens and their split, so equal text gives equal digests anywhere.


class _Piece(NamedTuple):
    text: str
    held_out: bool
    is_first: bool  # Of its document.
    is_last: bool


def _groups(documents: Iterable[Document], fraction: float) -> Iterator[list[_Piece]]:
    """Pieces, a few at a time. A hash of its text holds a document out, and so its copies too."""
    group: list[_Piece] = []
    chars = 0
    for document in documents:
        pieces = iter(document)
        text = next(pieces, "")
        held_out = zlib.crc32(text.encode()) < fraction * 2**32
        is_first = True
        while text:
            following = next(pieces, "")
            group.append(_Piece(text, held_out, is_first, not following))
            chars += len(text)
            if chars >= _GROUP_CHARS or len(group) >= _GROUP_PIECES:
                yield group
                group, chars = [], 0
            text, is_first = following, False
    if group:
        yield group


def _boundary(tokens: np.ndarray, held_out: int, fraction: float, separator: int) -> int:
    """Where validation starts in a domain whose last `held_out` tokens were chosen for it."""
    wanted = fraction * len(tokens)
    fewest = wanted / _SHARE_TOLERANCE
    most = min(wanted * _SHARE_TOLERANCE, (len(tokens) + wanted) / 2)
    if fewest <= held_out <= most:
        return len(tokens) - held_out
    # With few documents the hash picks far too much or little. Take the end of the domain
    # instead, from the start of a document if there is one near enough.
    ideal = len(tokens) - int(wanted)
    first = max(0, ideal - _SEARCH_TOKENS)
    starts = first + 1 + np.flatnonzero(tokens[first : ideal + _SEARCH_TOKENS] == separator)
    starts = starts[(fewest <= len(tokens) - starts) & (len(tokens) - starts <= most)]
    return int(starts[np.abs(starts - ideal).argmin()]) if len(starts) else ideal


def _write_domain(
    file: IO[bytes],
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    fraction: float,
    folder: Path,
) -> int:
    """Appends a domain's tokens, held-out documents last. Returns how many are held out."""
    dtype = _token_dtype(tokenizer)
    separator, reported = dtype.type(tokenizer.separator).tobytes(), time.monotonic()
    opening = np.array(tokenizer.opening, dtype).tobytes()
    with tempfile.TemporaryFile(dir=folder) as aside:
        for group in _groups(documents, fraction):
            for piece, tokens in zip(group, tokenizer.encode([p.text for p in group]), strict=True):
                data = opening * piece.is_first + tokens.astype(dtype, copy=False).tobytes()
                (aside if piece.held_out else file).write(
                    data + separator if piece.is_last else data
                )
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                log.info("%s tokens so far", f"{(file.tell() + aside.tell()) // dtype.itemsize:,}")
        held_out = aside.tell() // dtype.itemsize
        aside.seek(0)
        shutil.copyfileobj(aside, file)
    file.flush()
    return held_out


def _token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1)


def _tokenise(source: Source, tokenizer: Tokenizer, fraction: float, path: Path) -> dict:
    dtype, domains = _token_dtype(tokenizer), []
    with replacing(path) as file:
        for name, documents in source.domains.items():
            start = file.tell() // dtype.itemsize
            held_out = _write_domain(file, documents, tokenizer, fraction, path.parent)
            end = file.tell() // dtype.itemsize
            if end > start:
                tokens = np.memmap(file, dtype, "r", start * dtype.itemsize, (end - start,))
                boundary = _boundary(tokens, held_out, fraction, tokenizer.separator)
                domains.append(Domain(name, start, start + boundary, end))
                file.seek(0, os.SEEK_END)
        if not any(domain.boundary - domain.start > 1 for domain in domains):
            raise InputError(f"data.path {source.name} holds no text to train on")
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        digest.update(repr([domain[1:] for domain in domains]).encode())
        return {"domains": domains, "digest": digest.hexdigest(), "bytes": file.tell()}


def _read_index(folder: Path, stamp: str) -> dict | None:
    try:
        index = json.loads((folder / "index.json").read_bytes())
        whole = (folder / "tokens.bin").stat().st_size == index["bytes"]
        return index if whole and index["stamp"] == stamp else None
    except (OSError, ValueError, KeyError):
        return None


def open_corpus(config: DataConfig, tokenizer: Tokenizer) -> Corpus:
    """The corpus's tokens. They are made again only if its files or these settings have changed."""
    source, fraction = find_source(config), config.validation_fraction
    settings = tokenizer.fingerprint, config.text_field, config.exclude, fraction
    folder = cache_root() / "tokens" / name_for(source.name, *settings)
    stamp = name_for(CACHE_VERSION, source.stamp)
    with deriving(folder, "the token cache"):
        index = _read_index(folder, stamp)
        if index is None:
            (folder / "index.json").unlink(missing_ok=True)
            index = _tokenise(source, tokenizer, fraction, folder / "tokens.bin")
            with replacing(folder / "index.json") as file:
                file.write(json.dumps({"stamp": stamp, **index}).encode())
        tokens = np.memmap(folder / "tokens.bin", _token_dtype(tokenizer), "r")
    return Corpus(tokens, [Domain(*domain) for domain in index["domains"]], index["digest"])
