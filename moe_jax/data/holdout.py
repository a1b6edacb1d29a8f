"""Which text of a corpus is held out for validation.

This is decided on the text's UTF-8 bytes, so that it is the same text under every tokenizer.
"""

import hashlib
import io
import mmap
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from moe_jax.data.conversations import Conversation
from moe_jax.data.documents import PIECE_CHARS, Document, pieces_of
from moe_jax.data.records import Entry
from moe_jax.data.tokenizers import ByteTokenizer
from moe_jax.errors import InputError

_SHARE_TOLERANCE = 4  # How many times off the held-out share may be, to keep documents whole.
_SEARCH_TOKENS = 1 << 22
_DOCUMENT_END = bytes([ByteTokenizer.separator])


class Domain(NamedTuple):
    """tokens[start:boundary] are for training and tokens[boundary:end] for validation."""

    name: str
    start: int
    boundary: int
    end: int


class Piece(NamedTuple):
    text: str
    held_out: bool
    is_first: bool  # Of its document.
    is_last: bool


def _pieces(documents: Iterable[Entry], holds_out: Callable[[str], bool]) -> Iterator[Piece]:
    for document in documents:
        if isinstance(document, Conversation):
            raise InputError(
                f"{document.where} is a conversation, in a corpus that began as plain text; "
                "leave the files of one kind out with data.exclude"
            )
        pieces = iter(document)
        text = next(pieces, "")
        held_out = holds_out(text)
        is_first = True
        while text:
            following = next(pieces, "")
            yield Piece(text, held_out, is_first, not following)
            text = following
            is_first = False


def split_by_hash(documents: Iterable[Entry], fraction: float) -> Iterator[Piece]:
    """A hash of its text holds a document out, and so its copies too."""
    return _pieces(documents, lambda text: zlib.crc32(text.encode()) < fraction * 2**32)


def on_one_side(documents: Iterable[Entry], held_out: bool) -> Iterator[Piece]:
    return _pieces(documents, lambda _: held_out)


def find_boundary(tokens: np.ndarray, held_out: int, fraction: float, separator: int) -> int:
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


def _documents(text: mmap.mmap, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Where each document that ends between these bytes starts and ends, without its end mark."""
    start = text.rfind(_DOCUMENT_END, 0, start) + 1
    while (stop := text.find(_DOCUMENT_END, start, end)) >= 0:
        yield start, stop
        start = stop + 1


def find_copies(text: mmap.mmap, domains: list[Domain]) -> set[int]:
    """Where those held-out documents start that some domain also has for training."""

    def digest(start: int, stop: int) -> bytes:
        return hashlib.sha256(memoryview(text)[start:stop]).digest()

    held_out = [span for d in domains for span in _documents(text, d.boundary, d.end)]
    lengths = {stop - start for start, stop in held_out}
    digests = {start: digest(start, stop) for start, stop in held_out}
    unseen = set(digests.values())
    for domain in domains if held_out else ():
        for start, stop in _documents(text, domain.start, domain.boundary):
            if stop - start in lengths:
                unseen.discard(digest(start, stop))
    return {start for start, own in digests.items() if own not in unseen}


def _decoded(text: mmap.mmap, start: int, stop: int) -> Document:
    if stop - start <= PIECE_CHARS:
        return [text[start:stop].decode()]
    reader = pa.BufferReader(memoryview(text)[start:stop])
    return pieces_of(io.TextIOWrapper(reader, "utf-8", newline="\n"))


def read_back(text: mmap.mmap, domain: Domain, copies: set[int]) -> Iterator[Piece]:
    """A domain's pieces on their sides of its boundary, less the held-out text of `copies`."""
    boundary = domain.boundary
    while boundary < domain.end and text[boundary] & 0xC0 == 0x80:  # Within a character.
        boundary += 1
    for start, stop in _documents(text, domain.start, domain.end):
        cut = min(max(start, boundary), stop)
        if start in copies:
            stop = cut
        for piece in on_one_side([_decoded(text, start, cut)], held_out=False):
            yield piece._replace(is_last=piece.is_last and cut == stop)
        for piece in on_one_side([_decoded(text, cut, stop)], held_out=True):
            yield piece._replace(is_first=piece.is_first and cut == start)
