"""How codes lie in memory, so that a vector instruction meets many rows at once.

A *panel* is 16 rows of a matrix, and a *step* is 32 neighbours in a row. A *word* is 32 bits, and
has a byte for each of four neighbours. The 16 rows' words lie side by side, so their sums need no
work across a vector. Matrices are padded to whole panels and steps.

A step's eight words of codes are packed into as many words as a code has bits: first the low four
bits of each code, and then any others.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

PANEL = 16
STEP = 32
STEP_WORDS = 8
EACH_BYTE = 0x01010101

_PLANES = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


class Plane(NamedTuple):
    """Some of each code's bits, which take as many words of a step."""

    first_bit: int  # In the code. It is also the number of the plane's first word.
    bits: int

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1

    def place(self, word: int) -> tuple[int, int]:
        """The packed word that has those bits of an unpacked one, and how far they are shifted."""
        return self.first_bit + word % self.bits, word // self.bits * self.bits


def planes(bits: int) -> Iterator[Plane]:
    first_bit = 0
    for own in _PLANES[bits]:
        yield Plane(first_bit, own)
        first_bit += own


def in_panels(rows: np.ndarray) -> np.ndarray:
    """[out, ...] -> [panels, ..., PANEL]"""
    if missing := -len(rows) % PANEL:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return np.ascontiguousarray(np.moveaxis(rows.reshape(-1, PANEL, *rows.shape[1:]), 1, -1))


def as_words(codes: np.ndarray) -> np.ndarray:
    """Bytes [out, in] -> words [panels, steps, STEP_WORDS, PANEL]"""
    if missing := -codes.shape[1] % STEP:
        codes = np.pad(codes, ((0, 0), (0, missing)))
    words = np.ascontiguousarray(codes).view(np.uint32)
    return in_panels(words.reshape(len(codes), -1, STEP_WORDS))


def pack(words: np.ndarray, bits: int) -> np.ndarray:
    """[panels, steps, STEP_WORDS, PANEL] -> [panels, steps, bits, PANEL]"""
    if bits == 8:
        return words
    packed = np.zeros((*words.shape[:2], bits, PANEL), np.uint32)
    for plane in planes(bits):
        own = words >> plane.first_bit & plane.mask * EACH_BYTE
        for word in range(0, STEP_WORDS, plane.bits):
            first, shift = plane.place(word)
            packed[:, :, first : first + plane.bits] |= own[:, :, word : word + plane.bits] << shift
    return packed
