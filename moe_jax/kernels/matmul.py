"""A single-threaded matrix product for float32 and bfloat16, summed in float32.

It stands in for BLAS because NumPy's has no bfloat16, and because an expert's weights meet few
rows: the next block of them has to arrive from memory while this one is multiplied.
"""

from typing import Any

import jax.numpy as jnp
import numba
import numpy as np

from moe_jax.int8 import SCALE_BYTES
from moe_jax.kernels import simd
from moe_jax.kernels.host import padded
from moe_jax.kernels.runtime import CACHE_LINE, address, array_at, ceil_divide, helper, intrinsic
from moe_jax.kernels.scalar import float_at, narrow, widen
from moe_jax.kernels.simd import DOT_COLUMNS, DOT_ROWS, LANES, TILE_COLUMNS, TILE_ROWS

# The right operand is copied one block at a time to where it stays in L2.
_BLOCK_WORDS = 384
_BLOCK_COLUMNS = 128
_FEW_ROWS = 16  # So few do not repay that copy.
_AHEAD_BYTES = 4096  # How far ahead of its use a weight that is read in place is asked for.
_SLICE_VALUES = 1 << 17

Workspace = tuple[np.ndarray, np.ndarray]


def workspace(max_rows: int, dtype: Any) -> tuple:
    """The scratch for one thread's products, whose results have up to `max_rows` rows."""
    paired_rows = max_rows if dtype == jnp.bfloat16 else 1
    return padded(_BLOCK_WORDS, _BLOCK_COLUMNS), padded(_BLOCK_WORDS, paired_rows)


@helper
def slice_width(depth: int) -> int:
    """How many columns of a product make a good task, when threads share it."""
    return _BLOCK_COLUMNS * ceil_divide(_SLICE_VALUES, _BLOCK_COLUMNS * depth)


@helper
def _pack(words: np.ndarray, b: np.ndarray, like: np.ndarray) -> None:
    """Writes b [depth, columns] as words[depth in words, columns] of the type of `like`."""
    per_word = 4 // like.itemsize
    depth, columns = b.shape
    target, target_row, source = address(words), words.strides[0], address(b)
    whole_words, whole_columns = depth // per_word, columns - columns % LANES
    if b.strides[1] == b.itemsize == like.itemsize:
        for k in range(whole_words):
            for j in range(0, whole_columns, LANES):
                start = source + k * per_word * b.strides[0] + j * b.itemsize
                simd.copy_words(b, target + k * target_row + 4 * j, start, b.strides[0])
    else:
        whole_words -= whole_words % LANES
        for j in range(0, whole_columns, LANES):
            for k in range(0, whole_words, LANES):
                start = source + j * b.strides[1] + k * per_word * b.itemsize
                place = target + k * target_row + 4 * j, target_row
                simd.transpose_square((like, b), place, (start, b.strides[1]))

    # The ragged edges go value by value. A zero completes the last word of an odd depth.
    values = words.view(like.dtype)
    whole_depth = whole_words * per_word
    for k in range(whole_depth if whole_columns == columns else 0, depth + depth % per_word):
        for j in range(whole_columns if k < whole_depth else 0, columns):
            value = widen(b[k, j]) if k < depth else np.float32(0)
            values[k // per_word, j * per_word + k % per_word] = narrow(value, like)


@helper
def _prefetch_plan(block: np.ndarray, tiles: int, words: int) -> tuple[int, int, int, int]:
    """Spreads the fetching of a block over `tiles` tiles, each taking part of a column of lines.

    Returns the tiles that have work, tiles per column, lines per tile and the lines' stride.
    """
    axis = 0 if block.strides[1] == block.itemsize else 1
    columns = ceil_divide(block.shape[1 - axis] * block.itemsize, CACHE_LINE) if block.size else 0
    parts = max(tiles // max(columns, 1), ceil_divide(block.shape[axis], words), 1)
    return columns * parts, parts, ceil_divide(block.shape[axis], parts), block.strides[axis]


@helper
def _multiply_few(c: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool) -> None:
    """For a stored by rows and b by columns. It streams b from memory once, front to back."""
    (m, depth), n = a.shape, b.shape[1]
    rate = DOT_COLUMNS * LANES * b.itemsize // ceil_divide(m, DOT_ROWS)
    for j in range(0, n, DOT_COLUMNS):
        start = address(b) + j * b.strides[1]
        ahead = start + max(_AHEAD_BYTES, DOT_COLUMNS * b.strides[1])
        for i in range(0, m, DOT_ROWS):
            simd.dot_tile(
                (a, b),
                (address(c) + i * c.strides[0] + 4 * j, c.strides[0]),
                (address(a) + i * a.strides[0], a.strides[0]),
                (start, b.strides[1]),
                (m - i, n - j, depth // LANES),
                (ahead + i // DOT_ROWS * rate * (depth // LANES), rate),
                add,
            )


@helper
def _multiply_many(c: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool, work: Workspace) -> None:
    packed, pairs = work
    per_word = 4 // a.itemsize
    (m, depth), n = a.shape, b.shape[1]
    unit = LANES * per_word
    step = unit * ceil_divide(depth, unit * ceil_divide(depth, _BLOCK_WORDS * per_word))
    for k in range(0, depth, step):
        left = a[:, k : k + step]
        words = ceil_divide(left.shape[1], per_word)
        a_start, a_row, a_step = address(left), a.strides[0], a.strides[1] * per_word
        if per_word == 2 and a.strides[1] != a.itemsize:
            _pack(pairs, left.T, a)
            a_start, a_row, a_step = address(pairs), 4, pairs.strides[0]
        for j in range(0, n, _BLOCK_COLUMNS):
            stop = min(j + _BLOCK_COLUMNS, n)
            _pack(packed, b[k : k + step, j:stop], a)

            next_k, next_j = (k, stop) if stop < n else (k + step, 0)
            upcoming = b[next_k : next_k + step, next_j : next_j + _BLOCK_COLUMNS]
            tiles = ceil_divide(m, TILE_ROWS) * ceil_divide(stop - j, TILE_COLUMNS)
            fetching, parts, lines, stride = _prefetch_plan(upcoming, tiles, words)
            rate, tile = 256 * lines // words, 0

            for i in range(0, m, TILE_ROWS):
                for column in range(j, stop, TILE_COLUMNS):
                    offset = tile // parts * CACHE_LINE + tile % parts * lines * stride
                    ahead = address(upcoming) + offset
                    simd.multiply_tile(
                        a,
                        (address(c) + i * c.strides[0] + 4 * column, c.strides[0]),
                        (a_start + i * a_row, a_row, a_step),
                        (address(packed) + 4 * (column - j), packed.strides[0]),
                        (m - i, stop - column, words),
                        (ahead, stride, rate) if tile < fetching else (a_start, 0, 0),
                        add or k > 0,
                    )
                    tile += 1


@helper
def _scale_columns(c: np.ndarray, b: np.ndarray, scales: np.ndarray) -> None:
    """By the scale that ends each column of an int8 b. `scales` is scratch."""
    first_scale = address(b) + len(b) - SCALE_BYTES
    for first in range(0, b.shape[1], len(scales)):
        count = min(len(scales), b.shape[1] - first)
        for j in range(count):
            scales[j] = float_at(first_scale + (first + j) * b.strides[1])
        for i in range(len(c)):
            row = array_at(address(c) + i * c.strides[0] + 4 * first, (count,), scales)
            for j in range(count):
                row[j] *= scales[j]


@helper
def _multiply(c: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool, work: Workspace) -> None:
    m, depth = a.shape
    along_depth = a.strides[1] == a.itemsize and b.strides[0] == b.itemsize
    if m <= _FEW_ROWS and along_depth and depth % LANES == 0:
        _multiply_few(c, a, b, add)
    else:
        _multiply_many(c, a, b[:depth], add, work)
    if b.itemsize == 1:
        _scale_columns(c[:m], b, work[0][0])


@intrinsic
def matmul(typing: Any, c: Any, a: Any, b: Any, add: Any, work: Any) -> Any:
    """c [M, N] (+)= a [M, K] @ b [K, N], with K > 0.

    c is float32 and stored by rows. a and b are stored by rows or by columns. A bfloat16 `a` that
    is stored by rows needs an even K. A float32 `a` may meet a 16-bit `b` stored by columns,
    or without `add` the transpose of a matrix of `moe_jax.int8`.
    """
    # Strided views all have one type, so the product is compiled once whatever the layouts.
    kinds = *(array.copy(layout="A") for array in (c, a, b)), numba.boolean, work
    function = numba.typeof(_multiply)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_function(function, signature)(builder, args)

    return function.get_call_type(typing, kinds, {}), emit
