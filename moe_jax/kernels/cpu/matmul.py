"""A single-threaded matrix product for float32 and 16-bit weights.

It stands in for BLAS because NumPy's has no bfloat16, and because an expert's weights meet few
rows: the next block of them has to arrive from memory while this one is multiplied.
"""

import jax.numpy as jnp
import numba
import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from moe_jax.kernels.cpu import simd
from moe_jax.kernels.cpu.host import padded
from moe_jax.kernels.cpu.numba_types import (
    Context,
    Pointer,
    Signature,
    Type,
    Typed,
    TypingContext,
    Values,
)
from moe_jax.kernels.cpu.runtime import (
    CACHE_LINE,
    address,
    array_at,
    ceil_divide,
    helper,
    intrinsic,
)
from moe_jax.kernels.cpu.scalar import narrow, widen
from moe_jax.kernels.cpu.simd import DOT_COLUMNS, DOT_ROWS, TILE_COLUMNS, TILE_ROWS
from moe_jax.kernels.cpu.vectors import LANES

# The right operand is copied one block at a time to where it stays in L2.
_BLOCK_WORDS = 384
_BLOCK_COLUMNS = 128
_FEW_ROWS = 16  # So few do not repay that copy.
_AHEAD_ROWS = 16

_PACKED = padded(_BLOCK_WORDS, _BLOCK_COLUMNS)
PACKED_SHAPE = _PACKED.shape
PRODUCT_SCRATCH_BYTES = 4 * _PACKED.size

Workspace = tuple[np.ndarray, np.ndarray]


def workspace(dtype: DTypeLike, max_rows: int = 1) -> tuple:
    """The scratch for one thread's products, whose left operands have `dtype`.

    `max_rows` bounds the rows of those that are stored by columns.
    """
    return _PACKED, padded(_BLOCK_WORDS, max_rows if dtype == jnp.bfloat16 else 1)


@helper
def _pack(words: np.ndarray, b: np.ndarray, like: np.ndarray) -> None:
    """Writes b [depth, columns] as words[depth in words, columns] of the type of `like`."""
    per_word = 4 // like.itemsize
    depth, columns = b.shape
    target = address(words)
    target_row = words.strides[0]
    source = address(b)
    whole_words = depth // per_word
    whole_columns = columns - columns % LANES
    if b.strides[1] == b.itemsize:
        for k in range(whole_words):
            for j in range(0, whole_columns, LANES):
                start = source + k * per_word * b.strides[0] + j * b.itemsize
                simd.copy_words((like, b), target + k * target_row + 4 * j, start, b.strides[0])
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
def _multiply_few(c: np.ndarray, a: np.ndarray, b: np.ndarray, steps: int, add: bool) -> None:
    """For a stored by rows and b by columns. It reads b once, as a few separate streams, which the
    processor fetches ahead a third faster than one."""
    m = len(a)
    n = b.shape[1]
    gap = ceil_divide(n, DOT_COLUMNS)
    for j in range(gap):
        for i in range(0, m, DOT_ROWS):
            simd.dot_tile(
                (a, b),
                (address(c) + i * c.strides[0] + 4 * j, c.strides[0], 4 * gap),
                (address(a) + i * a.strides[0], a.strides[0]),
                (address(b) + j * b.strides[1], gap * b.strides[1]),
                (m - i, ceil_divide(n - j, gap), steps),
                add,
            )


@helper
def _multiply_unpacked(c: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool) -> None:
    """For a narrow float32 b that is stored by rows, which is the packed form already."""
    for i in range(0, len(a), TILE_ROWS):
        for j in range(0, b.shape[1], TILE_COLUMNS):
            simd.multiply_tile(
                a,
                (address(c) + i * c.strides[0] + 4 * j, c.strides[0]),
                (address(a) + i * a.strides[0], a.strides[0], a.strides[1]),
                (address(b) + 4 * j, b.strides[0]),
                (len(a) - i, b.shape[1] - j, len(b)),
                (address(b) + 4 * j + _AHEAD_ROWS * b.strides[0], b.strides[0], 256),
                add,
            )


@helper
def _multiply_many(c: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool, work: Workspace) -> None:
    packed, pairs = work
    per_word = 4 // a.itemsize
    m, depth = a.shape
    n = b.shape[1]
    unit = LANES * per_word
    step = unit * ceil_divide(depth, unit * ceil_divide(depth, _BLOCK_WORDS * per_word))
    for k in range(0, depth, step):
        left = a[:, k : k + step]
        words = ceil_divide(left.shape[1], per_word)
        a_start = address(left)
        a_row = a.strides[0]
        a_step = a.strides[1] * per_word
        if per_word == 2 and a.strides[1] != a.itemsize:
            _pack(pairs, left.T, a)
            a_start = address(pairs)
            a_row = 4
            a_step = pairs.strides[0]
        for j in range(0, n, _BLOCK_COLUMNS):
            stop = min(j + _BLOCK_COLUMNS, n)
            _pack(packed, b[k : k + step, j:stop], a)

            next_k, next_j = (k, stop) if stop < n else (k + step, 0)
            upcoming = b[next_k : next_k + step, next_j : next_j + _BLOCK_COLUMNS]
            tiles = ceil_divide(m, TILE_ROWS) * ceil_divide(stop - j, TILE_COLUMNS)
            fetching, parts, lines, stride = _prefetch_plan(upcoming, tiles, words)
            rate = 256 * lines // words
            tile = 0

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
def _multiply(c: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool, work: Workspace) -> None:
    m, depth = a.shape
    n = b.shape[1]
    is_packed = b.strides[1] == b.itemsize == 4 and n <= _BLOCK_COLUMNS
    along_depth = a.strides[1] == a.itemsize and b.strides[0] == b.itemsize
    if m <= _FEW_ROWS and along_depth and depth % LANES == 0:
        _multiply_few(c, a, b, depth // LANES, add)
    elif m <= _FEW_ROWS and is_packed and n % (TILE_COLUMNS // 2) == 0:
        _multiply_unpacked(c, a, b, add)
    else:
        _multiply_many(c, a, b, add, work)


@intrinsic
def matmul(typing: TypingContext, c: Type, a: Type, b: Type, add: Type, work: Type) -> Typed:
    """c [M, N] (+)= a [M, K] @ b [K, N], with K > 0.

    c is float32 and stored by rows. a and b are stored by rows or by columns. A bfloat16 `a` that
    is stored by rows needs an even K. A float32 `a` may meet a 16-bit `b`.
    """
    # Strided views all have one type, so the product is compiled once whatever the layouts.
    kinds = *(array.copy(layout="A") for array in (c, a, b)), numba.boolean, work
    function = numba.typeof(_multiply)

    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Values
    ) -> ir.Value:
        return context.get_function(function, signature)(builder, args)

    return function.get_call_type(typing, kinds, {}), emit


def product(
    out: Pointer,
    out_row: int,
    x: Pointer,
    x_row: int,
    tokens: int,
    rows: int,
    depth: int,
    first_row: int,
    scratch: Pointer,
    _format: int,
    values: Pointer,
    _scales: int,
    _multipliers: int,
) -> None:
    """With a matrix of floats, as `weights.multiply` calls it."""
    weight = array_at(values, (first_row + rows, depth))[first_row:]
    packed = array_at(scratch, PACKED_SHAPE)
    results = array_at(out, (tokens, out_row))[:, :rows]
    matmul(results, array_at(x, (tokens, x_row))[:, :depth], weight.T, False, (packed, packed))


def transposed_product(
    out: Pointer,
    out_row: int,
    x: Pointer,
    x_row: int,
    tokens: int,
    rows: int,
    depth: int,
    first_row: int,
    first_column: int,
    columns: int,
    add: int,
    scratch: Pointer,
    _format: int,
    values: Pointer,
    _scales: int,
    _multipliers: int,
) -> None:
    """With a matrix of floats, as `weights.multiply_transposed` calls it."""
    stack = array_at(values, (first_row + rows, depth))
    weight = stack[first_row:, first_column : first_column + columns]
    packed = array_at(scratch, PACKED_SHAPE)
    results = array_at(out, (tokens, out_row))[:, :columns]
    matmul(results, array_at(x, (tokens, x_row))[:, :rows], weight, add != 0, (packed, packed))
