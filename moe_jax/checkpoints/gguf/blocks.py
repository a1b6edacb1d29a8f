"""Moves the codes and scales of llama.cpp's blocks into a `Quantized`. Nothing is rounded.

Codes are moved as words, four at a time, and for a panel's rows side by side.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from moe_jax.quantization import FORMATS, Quantized
from moe_jax.quantization.layout import EACH_BYTE, PANEL, STEP_WORDS, in_panels, pack
from moe_jax.quantization.quantized import from_panels

_LOW_NIBBLES = 0x0F * EACH_BYTE
_HALF = "<f2"
_WORD = "<u4"

type _Fields = dict[str, np.ndarray]  # Each [panels, blocks, ..., PANEL].
type _Arrays = tuple[np.ndarray, ...]  # The packed words, the scales and any multipliers.


def _steps(words: np.ndarray) -> np.ndarray:
    return words.reshape(len(words), -1, STEP_WORDS, PANEL)


def _nibbles(words: np.ndarray) -> np.ndarray:
    """Of [panels, blocks, runs, words, PANEL]. A run has its low nibbles first, then its high."""
    return _steps(np.stack([words, words >> 4], 3) & _LOW_NIBBLES)


def _high_bits(words: np.ndarray, bits: int) -> np.ndarray:
    """Of [panels, blocks, runs, STEP_WORDS, PANEL]. A run's steps share each byte."""
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
    return _steps((words[:, :, :, None] >> shifts & ((1 << bits) - 1) * EACH_BYTE) << 4)


def _as_they_lie(fields: _Fields) -> _Arrays:
    return fields["codes"], fields["scales"]


def _five_bits(fields: _Fields) -> _Arrays:
    """Bit j of `high` belongs to code j."""
    word = np.arange(STEP_WORDS, dtype=np.uint32)[:, None]
    spread = (fields["high"] >> 4 * word & 15) * 0x00204081 & EACH_BYTE  # A bit to each byte.
    fifth = np.bitwise_or.reduce(spread << word, axis=2, keepdims=True)
    return np.concatenate([fields["codes"], fifth], 2), fields["scales"]


def _with_minimums(fields: _Fields) -> _Arrays:
    """Q4_K and Q5_K. Each of eight groups has 6-bit multipliers of a scale and of a minimum."""
    codes = _nibbles(fields["codes"])
    if "high" in fields:
        codes |= _high_bits(fields["high"], 1)
    firsts = fields["multipliers"][:, :, :2]  # With the top bits of the last four groups'.
    rest = fields["multipliers"][:, :, 2]
    lasts = np.stack([rest & 15, rest >> 4], 2) | firsts >> 6 << 4
    multipliers = np.concatenate([firsts & 63, lasts], 3).swapaxes(2, 3).astype(np.int8, "C")
    scales = fields["scales"] * np.array([[1], [-1]], np.float16)
    return pack(codes, 5 if "high" in fields else 4), scales, multipliers


def _q6_k(fields: _Fields) -> _Arrays:
    codes = _nibbles(fields["codes"]) | _high_bits(fields["high"], 2)
    return pack(codes, 6), fields["scales"], fields["multipliers"]


def _iq4_xs(fields: _Fields) -> _Arrays:
    group = np.arange(8, dtype=np.uint32)[:, None]
    multipliers = fields["low"] >> 4 * group & 15 | (fields["high"] >> 2 * group & 3) << 4
    return fields["codes"], fields["scales"], multipliers.astype(np.int8) - 32


class BlockType(NamedTuple):
    """One of llama.cpp's types, with the fields of a block in their order."""

    format: str
    values: int
    layout: np.dtype
    arrays: Callable[[_Fields], _Arrays]

    def decode(self, rows: np.ndarray) -> Quantized:
        """From a matrix's bytes [out, bytes in a row]."""
        blocks = rows.view(self.layout)
        fields = {name: in_panels(blocks[name]) for name in self.layout.names or ()}
        format = FORMATS[self.format]
        words, scales, *multipliers = self.arrays(fields)
        shape = (len(rows), blocks.shape[1] * self.values)
        return from_panels(format, shape, words, scales.view(format.scale_dtype), *multipliers)


def _block(
    format: str, values: int, arrays: Callable[[_Fields], _Arrays], **fields: tuple
) -> tuple[str, BlockType]:
    layout = np.dtype([(name, kind, shape) for name, (kind, *shape) in fields.items()])
    return format.upper(), BlockType(format, values, layout, arrays)


_SCALE = (_HALF, 1)
_WITH_OFFSET = (_HALF, 2)
_NIBBLES = (_WORD, 4)
_SIX_BIT_PAIRS = ("u1", 3, 4)

BLOCKS = dict([
    _block("q8_0", 32, _as_they_lie, scales=_SCALE, codes=(_WORD, 8)),
    _block("q4_0", 32, _as_they_lie, scales=_SCALE, codes=_NIBBLES),
    _block("q4_1", 32, _as_they_lie, scales=_WITH_OFFSET, codes=_NIBBLES),
    _block("iq4_nl", 32, _as_they_lie, scales=_SCALE, codes=_NIBBLES),
    _block("mxfp4", 32, _as_they_lie, scales=("u1", 1), codes=_NIBBLES),
    _block("q5_0", 32, _five_bits, scales=_SCALE, high=(_WORD, 1), codes=_NIBBLES),
    _block("q5_1", 32, _five_bits, scales=_WITH_OFFSET, high=(_WORD, 1), codes=_NIBBLES),
    _block("q4_k", 256, _with_minimums, scales=_WITH_OFFSET, multipliers=_SIX_BIT_PAIRS,
           codes=(_WORD, 4, 8)),
    _block("q5_k", 256, _with_minimums, scales=_WITH_OFFSET, multipliers=_SIX_BIT_PAIRS,
           high=(_WORD, 1, 8), codes=(_WORD, 4, 8)),
    _block("q6_k", 256, _q6_k, codes=(_WORD, 2, 16), high=(_WORD, 2, 8), multipliers=("i1", 16),
           scales=_SCALE),
    _block("iq4_xs", 256, _iq4_xs, scales=_SCALE, high=("<u2", 1), low=(_WORD, 1),
           codes=(_WORD, 32)),
])  # fmt: skip
