"""Tokenises a corpus once, into a memory-mapped cache."""

import hashlib
import itertools
import json
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from moe_jax.config import DataConfig, SpecialTokens
from moe_jax.data import holdout
from moe_jax.data.chat_corpus import CHAT_TOKEN, with_first_seen, write_conversations
from moe_jax.data.holdout import Domain, Piece
from moe_jax.data.sources import DATA_VERSION, Source, find_source
from moe_jax.data.special_tokens import SpecialTokenRule
from moe_jax.data.tokenizers import ByteTokenizer, Tokenizer
from moe_jax.derived import cache_root, deriving, name_for
from moe_jax.errors import require
from moe_jax.files import replacing

log = logging.getLogger(__name__)

CACHE_VERSION = 2
# How much goes to the tokenizer at once.
_GROUP_CHARS = 1 << 20
_GROUP_PIECES = 4096
_REPORT_SECONDS = 10


class Corpus(NamedTuple):
    tokens: np.ndarray  # Memory-mapped. Each document ends with the tokenizer's separator.
    domains: list[Domain]
    digest: str  # Of the tokens and their split, so equal text gives equal digests anywhere.
    separator: int | None = None
    # Only for conversations, which are examples that follow one another:
    has_loss: np.ndarray | None = None  # For each token, whether predicting it counts.
    bounds: np.ndarray | None = None  # Where each example starts, and then where the last ends.

    @property
    def has_conversations(self) -> bool:
        return self.bounds is not None


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    chars = 0
    for piece in pieces:
        group.append(piece)
        chars += len(piece.text)
        if chars >= _GROUP_CHARS or len(group) >= _GROUP_PIECES:
            yield group
            group = []
            chars = 0
    if group:
        yield group


def _token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1)


class _TokenWriter:
    """Appends domains to a file of tokens, each with its held-out text last."""

    def __init__(
        self, file: IO[bytes], folder: Path, tokenizer: Tokenizer, special_tokens: SpecialTokens
    ) -> None:
        self._file = file
        self._folder = folder
        self._tokenizer = tokenizer
        self._rule = SpecialTokenRule(tokenizer, special_tokens)
        self._dtype = _token_dtype(tokenizer)
        self._reported = time.monotonic()

    def _encoded(self, group: list[Piece]) -> Iterator[bytes]:
        tokenizer = self._tokenizer
        bos = np.array(tokenizer.bos, self._dtype).tobytes()
        separator = self._dtype.type(tokenizer.separator).tobytes()
        flags = [self._rule.means_tokens(piece.text, piece.is_first) for piece in group]
        encoded = {}
        for flag in set(flags):
            texts = [piece.text for piece, own in zip(group, flags, strict=True) if own == flag]
            encoded[flag] = iter(tokenizer.encode(texts, special_tokens=flag))
        for piece, flag in zip(group, flags, strict=True):
            data = next(encoded[flag]).astype(self._dtype, copy=False).tobytes()
            # Text that spells out special tokens may bring these two itself.
            if piece.is_first and not (flag and data.startswith(bos)):
                data = bos + data
            if piece.is_last and not (flag and data.endswith(separator)):
                data += separator
            yield data

    def add(self, name: str, pieces: Iterable[Piece]) -> Domain:
        file = self._file
        size = self._dtype.itemsize
        start = file.seek(0, os.SEEK_END)
        with tempfile.TemporaryFile(dir=self._folder) as aside:
            for group in _groups(pieces):
                for piece, data in zip(group, self._encoded(group), strict=True):
                    (aside if piece.held_out else file).write(data)
                if time.monotonic() - self._reported > _REPORT_SECONDS:
                    self._reported = time.monotonic()
                    unit = "bytes" if isinstance(self._tokenizer, ByteTokenizer) else "tokens"
                    log.info("%s %s so far", f"{(file.tell() + aside.tell()) // size:,}", unit)
            boundary = file.tell()
            aside.seek(0)
            shutil.copyfileobj(aside, file)
        file.flush()
        return Domain(name, start // size, boundary // size, file.tell() // size)

    def tokens(self, domain: Domain) -> np.ndarray:
        offset = domain.start * self._dtype.itemsize
        return np.memmap(self._file, self._dtype, "r", offset, (domain.end - domain.start,))


def _write_split(
    file: IO[bytes], folder: Path, source: Source, tokenizer: Tokenizer, fraction: float
) -> list[Domain]:
    """Writes the source as plain text, and settles what each domain holds out."""
    writer = _TokenWriter(file, folder, tokenizer, "text")
    domains = []
    splits = source.validation if fraction else {}
    for name in source.domains | splits:
        documents = source.domains.get(name, ())
        if name in splits:
            training = holdout.on_one_side(documents, held_out=False)
            validation = holdout.on_one_side(splits[name], held_out=True)
            domain = writer.add(name, itertools.chain(training, validation))
        else:
            domain = writer.add(name, holdout.split_by_hash(documents, fraction))
            if domain.end > domain.start:
                held_out = domain.end - domain.boundary
                tokens = writer.tokens(domain)
                boundary = holdout.find_boundary(tokens, held_out, fraction, tokenizer.separator)
                domain = domain._replace(boundary=domain.start + boundary)
        if domain.end > domain.start:
            domains.append(domain)
    return domains


def _write_tokens(
    file: IO[bytes], folder: Path, source: Source, tokenizer: Tokenizer, config: DataConfig
) -> list[Domain]:
    """Splits the text as bytes, and only then tokenises it."""
    domains = _write_split(file, folder, source, ByteTokenizer(), config.validation_fraction)
    if not domains:
        return []
    text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    copies = holdout.find_copies(text, domains)
    if copies:
        log.info("%d held-out documents are also trained on, and are not scored", len(copies))
    elif isinstance(tokenizer, ByteTokenizer):
        return domains
    with tempfile.TemporaryFile(dir=folder) as tokens:
        writer = _TokenWriter(tokens, folder, tokenizer, config.special_tokens)
        domains = [writer.add(d.name, holdout.read_back(text, d, copies)) for d in domains]
        tokens.seek(0)
        file.seek(0)
        file.truncate()
        shutil.copyfileobj(tokens, file)
    return [domain for domain in domains if domain.end > domain.start]


def _tokenise(
    source: Source, tokenizer: Tokenizer, config: DataConfig, path: Path, version: int
) -> dict:
    source, has_conversations = with_first_seen(source)
    if has_conversations:
        return write_conversations(source, tokenizer, config.validation_fraction, path)
    with replacing(path) as file:
        if version == 1:  # These runs held out a share of the tokens, not of the text.
            domains = _write_split(file, path.parent, source, tokenizer, config.validation_fraction)
        else:
            domains = _write_tokens(file, path.parent, source, tokenizer, config)
        require(
            any(domain.boundary - domain.start > 1 for domain in domains),
            f"data.path {source.name} holds no text to train on",
        )
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        digest.update(repr([domain[1:] for domain in domains]).encode())
        return {"domains": domains, "digest": digest.hexdigest(), "bytes": file.tell()}


def _read_index(folder: Path, stamp: str) -> dict | None:
    try:
        index = json.loads((folder / "index.json").read_bytes())
        whole = (folder / "tokens.bin").stat().st_size == index["bytes"]
        return index if whole and index["stamp"] == stamp else None
    except OSError, ValueError, KeyError, TypeError:
        return None


def open_corpus(config: DataConfig, tokenizer: Tokenizer, version: int = DATA_VERSION) -> Corpus:
    """The corpus's tokens. They are made again only if its files or these settings have changed.

    A run keeps the data `version` that it began with, so that it resumes on the same tokens.
    """
    source = find_source(config, version=version)
    settings = config.text_field, config.exclude, config.splits, config.special_tokens
    name = name_for(
        source.name, tokenizer.fingerprint, config.validation_fraction, settings, version
    )
    folder = cache_root() / "tokens" / name
    stamp = name_for(CACHE_VERSION, source.stamp)
    with deriving(folder, "the token cache"):
        index = _read_index(folder, stamp)
        template = tokenizer.template_fingerprint
        if index is None or index.get("template", template) != template:
            (folder / "index.json").unlink(missing_ok=True)
            index = _tokenise(source, tokenizer, config, folder / "tokens.bin", version)
            with replacing(folder / "index.json") as file:
                file.write(json.dumps({"stamp": stamp, **index}).encode())
        has_conversations = "template" in index
        dtype = CHAT_TOKEN if has_conversations else _token_dtype(tokenizer)
        stored = np.memmap(folder / "tokens.bin", dtype, "r")
    domains = [Domain(*domain) for domain in index["domains"]]
    if not has_conversations:
        return Corpus(stored, domains, index["digest"], tokenizer.separator)
    bounds = np.append(np.flatnonzero(stored["is_first"]), len(stored))
    return Corpus(stored["token"], domains, index["digest"], None, stored["has_loss"], bounds)
