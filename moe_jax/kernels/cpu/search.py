"""Quantises weights to int4, by a search for the scale and offset that suit each group best.

Every loop runs over many groups side by side. So it vectorises without reordering any sum, and all
machines get the same codes.
"""

import ctypes
import functools
import itertools

import numba
import numpy as np

from moe_jax.kernels.cpu.numba_types import Pointer
from moe_jax.kernels.cpu.runtime import array_at, compile_to_c, helper
from moe_jax.kernels.cpu.scalar import maximum
from moe_jax.quantization import INT4, Quantized
from moe_jax.quantization.layout import PANEL, STEP, as_words, in_panels, pack
from moe_jax.quantization.quantized import from_panels

Array = np.ndarray
Float = np.float32

_BLOCK = INT4.block or 0
_AT_ONCE = 128  # Groups, whose weights then stay in L1.
_SIZE = Float(STEP)
_TOP_CODE = Float(15)
_TINY = Float(1e-30)
# By how many steps the search moves each end of a group's range inwards.
_INSETS = tuple(itertools.product(map(Float, (-0.2, 0.15, 0.5, 0.85)), repeat=2))

# The rows of the scratch, each with a value for each group. The weights follow, less their mean.
_MEAN, _LOW, _HIGH, _INVERSE, _OFFSET, _TOTAL, _SQUARES, _JOINT = range(8)
_BEST, _BEST_SCALE, _BEST_OFFSET, _WEIGHTS = range(8, 12)
_SCRATCH = (_WEIGHTS + STEP, _AT_ONCE)

_inlined = functools.partial(helper, forceinline=True)


@_inlined
def _nearest(value: Float, inverse: Float, offset: Float) -> Float:
    code = (value - offset) * inverse
    code = code if code > 0 else Float(0)
    return np.rint(code if code < _TOP_CODE else _TOP_CODE)


@helper
def _begin(scratch: Pointer, groups: Array) -> None:
    """Takes groups [_AT_ONCE, STEP], and notes their range."""
    rows = array_at(scratch, _SCRATCH)
    for n in range(_AT_ONCE):
        for j in range(STEP):
            rows[_WEIGHTS + j, n] = groups[n, j]
    for n in range(_AT_ONCE):
        rows[_MEAN, n] = rows[_LOW, n] = rows[_HIGH, n] = 0
        rows[_BEST, n] = rows[_BEST_SCALE, n] = rows[_BEST_OFFSET, n] = 0
    for j in range(STEP):
        for n in range(_AT_ONCE):
            rows[_MEAN, n] += rows[_WEIGHTS + j, n] / _SIZE
    for j in range(STEP):
        for n in range(_AT_ONCE):
            value = rows[_WEIGHTS + j, n] - rows[_MEAN, n]
            rows[_WEIGHTS + j, n] = value
            rows[_LOW, n] = -maximum(-value, -rows[_LOW, n])
            rows[_HIGH, n] = maximum(value, rows[_HIGH, n])


@helper
def _try_line(scratch: Pointer) -> None:
    """Fits the least-squares line through the codes that a line gives. Keeps the best so far."""
    rows = array_at(scratch, _SCRATCH)
    for n in range(_AT_ONCE):
        rows[_TOTAL, n] = rows[_SQUARES, n] = rows[_JOINT, n] = 0
    for first in range(_WEIGHTS, _WEIGHTS + STEP, 4):
        for n in range(_AT_ONCE):
            total = rows[_TOTAL, n]
            squares = rows[_SQUARES, n]
            joint = rows[_JOINT, n]
            for j in range(4):
                value = rows[np.uint64(first + j), n]
                code = _nearest(value, rows[_INVERSE, n], rows[_OFFSET, n])
                total += code
                squares += code * code
                joint += code * value
            rows[_TOTAL, n] = total
            rows[_SQUARES, n] = squares
            rows[_JOINT, n] = joint
    for n in range(_AT_ONCE):
        mean_code = rows[_TOTAL, n] / _SIZE
        spread = rows[_SQUARES, n] - rows[_TOTAL, n] * mean_code
        scale = rows[_JOINT, n] / spread if spread > 0 else Float(0)
        explained = scale * rows[_JOINT, n]
        is_best = explained > rows[_BEST, n]
        rows[_BEST, n] = explained if is_best else rows[_BEST, n]
        rows[_BEST_SCALE, n] = scale if is_best else rows[_BEST_SCALE, n]
        rows[_BEST_OFFSET, n] = -scale * mean_code if is_best else rows[_BEST_OFFSET, n]


def _fit(weights: Pointer, out: Pointer, scratch: Pointer, count: int) -> None:
    """out [count, 2] = the scale and offset of each group of weights [count, STEP]."""
    groups = array_at(weights, (count, STEP))
    factors = array_at(out, (count, 2))
    rows = array_at(scratch, _SCRATCH)
    for first in range(0, count, _AT_ONCE):
        _begin(scratch, groups[first:])
        for low, high in _INSETS:
            for n in range(_AT_ONCE):
                step = (rows[_HIGH, n] - rows[_LOW, n]) / _TOP_CODE
                rows[_INVERSE, n] = _TOP_CODE / (step * (_TOP_CODE - low - high) + _TINY)
                rows[_OFFSET, n] = rows[_LOW, n] + low * step
            _try_line(scratch)
        for n in range(_AT_ONCE):
            rows[_INVERSE, n] = Float(1) / (rows[_BEST_SCALE, n] + _TINY)
            rows[_OFFSET, n] = rows[_BEST_OFFSET, n]
        _try_line(scratch)
        for n in range(_AT_ONCE):
            factors[first + n, 0] = rows[_BEST_SCALE, n]
            factors[first + n, 1] = rows[_BEST_OFFSET, n] + rows[_MEAN, n]


def _round(weights: Pointer, lines: Pointer, out: Pointer, count: int) -> None:
    """out [count, STEP] = the codes of those weights, for scales and offsets [count, 2]."""
    groups = array_at(weights, (count, STEP))
    factors = array_at(lines, (count, 2))
    codes = array_at(out, (count, STEP))
    for n in range(count):
        inverse = Float(1) / (factors[n, 0] + _TINY)
        offset = factors[n, 1]
        for j in range(STEP):
            codes[n, j] = np.int32(_nearest(groups[n, j], inverse, offset))


def _run(function: object, *arrays: Array) -> None:
    """Other threads run meanwhile. The first array has a row for each group."""
    pointers = (numba.types.CPointer(numba.from_dtype(array.dtype)) for array in arrays)
    compiled = compile_to_c(function, numba.void(*pointers, numba.int64))  # type: ignore[arg-type]
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(compiled.address or 0)
    call(*(array.ctypes.data for array in arrays), len(arrays[0]))


def to_int4(matrix: np.ndarray) -> Quantized:
    out, depth = matrix.shape
    padded = np.zeros((out + -out % PANEL, depth + -depth % _BLOCK), np.float32)
    padded[:out, :depth] = matrix
    groups = padded.reshape(-1, STEP)
    fitted = np.empty((len(padded), padded.shape[1] // _BLOCK, _BLOCK // STEP, 2), np.float32)
    _run(_fit, groups, fitted, np.empty(_SCRATCH, np.float32))

    factors = in_panels(fitted)
    with np.errstate(all="ignore"):  # A damaged weight gives a scale that is not finite.
        top = np.abs(factors).max(2, keepdims=True)
        # This rounds up where float16 has few bits left.
        scales = (top / 127 + 2**-25).astype(np.float16)
        multipliers = np.rint(factors / np.fmax(scales, _TINY)).clip(-127, 127).astype(np.int8)
        # Beside a far outlier, a scale of 0 would make all of a group's weights its lowest.
        multipliers[..., 0, :] |= (multipliers[..., 0, :] == 0) & (factors[..., 0, :] > 0)
        held = np.moveaxis(multipliers * scales.astype(np.float32), -1, 1)
    codes = np.empty(padded.shape, np.uint8)
    _run(_round, groups, np.ascontiguousarray(held), codes)

    steps = -(-depth // STEP)
    words = pack(as_words(codes[:, : steps * STEP]), INT4.bits)
    multipliers = multipliers.reshape(len(words), -1, 2, PANEL)[:, :steps]
    return from_panels(INT4, (out, depth), words, scales, multipliers)
