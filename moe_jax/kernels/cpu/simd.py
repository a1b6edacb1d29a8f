"""The tiles of the float product, which Numba cannot express, as LLVM IR sized for this CPU.

A *word* is 32 bits: one float32, or two bfloat16 values that are neighbours along the summed axis.
Counting in words lets one matrix product serve both. Addresses and strides are bytes.
"""

import functools
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from moe_jax.kernels.cpu.numba_types import Context, Signature, Type, Typed, TypingContext, Values
from moe_jax.kernels.cpu.runtime import BFLOAT16, intrinsic
from moe_jax.kernels.cpu.scalar import emit_widen
from moe_jax.kernels.cpu.vectors import (
    F32,
    FEATURES,
    FLOATS,
    I32,
    I64,
    INTEGERS,
    LANES,
    broadcast,
    call,
    clamped,
    for_height,
    load_lanes,
    multiply_add,
    offset,
    pointer,
    prefetch,
    shuffle,
    store_lanes,
)

HAS_BFLOAT16 = "+avx512bf16" in FEATURES

# A tile's sums, one row of its right operand and a broadcast word must fit in the registers.
_TILE_VECTORS = 4 if "+avx512f" in FEATURES or "+neon" in FEATURES else 2
TILE_ROWS = 6
TILE_COLUMNS = _TILE_VECTORS * LANES
DOT_ROWS = _TILE_VECTORS
DOT_COLUMNS = 4

_ZIPPED = [i // 2 + i % 2 * LANES for i in range(2 * LANES)]  # a0 b0 a1 b1 ...


def _add_products(
    builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value, dtype: types.Type
) -> ir.Value:
    """Of words of `dtype`."""
    if dtype == types.float32:
        return multiply_add(builder, a, b, total)
    # llvmlite has no bfloat type; LLVM upgrades this older, integer form of the intrinsic.
    a, b = (builder.bitcast(words, INTEGERS) for words in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, a, b)


def _new_sum(builder: ir.IRBuilder) -> ir.Value:
    return cgutils.alloca_once_value(builder, FLOATS(None))


def _load_words(builder: ir.IRBuilder, address: ir.Value, stored: Type, wanted: Type) -> ir.Value:
    """LANES words of the `wanted` type, from values of that type or a narrower one."""
    if stored == wanted:
        return builder.load(pointer(builder, address, FLOATS), align=2)
    kind = ir.VectorType(ir.IntType(stored.bitwidth), LANES)
    values = builder.load(pointer(builder, address, kind), align=1)
    return emit_widen(builder, values, stored)


def _for_width(builder: ir.IRBuilder, columns: ir.Value, tile: Callable[[list], None]) -> None:
    """Emits `tile(masks)`, with a mask per vector, for a whole, a wide and a narrow tile."""
    width = broadcast(builder, builder.trunc(columns, I32))
    lanes = [width.type(list(range(j, j + LANES))) for j in range(0, TILE_COLUMNS, LANES)]
    masks = [builder.icmp_signed("<", lane, width) for lane in lanes]
    with builder.if_else(builder.icmp_signed(">=", columns, I64(TILE_COLUMNS))) as (whole, edge):
        with whole:  # Constant masks compile to plain loads and stores.
            tile([masks[0].type([1] * LANES)] * len(masks))
        with edge:
            is_wide = builder.icmp_signed(">", columns, I64(TILE_COLUMNS // 2))
            with builder.if_else(is_wide) as (wide, narrow):
                with wide:
                    tile(masks)
                with narrow:
                    tile(masks[: len(masks) // 2])


@intrinsic
def multiply_tile(
    _: TypingContext, like: Type, c: Type, a: Type, b: Type, size: Type, ahead: Type, add: Type
) -> Typed:
    """c[rows, columns] (+)= a[rows, depth] @ b[depth, columns] for one tile, held in registers.

    Args:
        like: any array of the operands' type.
        c: (address, row stride) of float32 values.
        a: (address, row stride, stride from word to word).
        b: (address, row stride) of words. TILE_COLUMNS of each row must be readable.
        size: (rows, columns, depth in words). Rows and columns past a tile are left alone.
        ahead: (address, stride, rate). Step k prefetches address + stride · ⌊k · rate / 256⌋.
        add: whether to add to c or overwrite it.
    """

    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        (c, c_row), (a, a_row, a_step), (b, b_row), (rows, columns, depth), ahead = (
            cgutils.unpack_tuple(builder, values) for values in args[1:6]
        )
        at = functools.partial(offset, builder)
        row = clamped(builder, rows, TILE_ROWS)

        def tile(masks: list[ir.Value]) -> None:
            vectors = range(len(masks))
            cells = [(i, j) for i in range(TILE_ROWS) for j in vectors]
            sums = {cell: _new_sum(builder) for cell in cells}
            out = {(i, j): pointer(builder, at(c, row[i], c_row), FLOATS, j) for i, j in cells}
            with cgutils.for_range(builder, depth) as loop:
                k = loop.index
                line = builder.lshr(builder.mul(k, ahead[2]), I64(8))
                prefetch(builder, at(ahead[0], line, ahead[1]))
                right = [pointer(builder, at(b, k, b_row), FLOATS, j) for j in vectors]
                right = [builder.load(place, align=4) for place in right]
                for i in range(TILE_ROWS):
                    word = pointer(builder, at(at(a, row[i], a_row), k, a_step), F32)
                    left = broadcast(builder, builder.load(word, align=2))
                    for j in vectors:
                        total = builder.load(sums[i, j])
                        total = _add_products(builder, total, left, right[j], like.dtype)
                        builder.store(total, sums[i, j])
            results = {cell: builder.load(sums[cell]) for cell in cells}
            with builder.if_else(args[6]) as (adds, overwrites):
                with adds:  # All are read first, since a short tile repeats its last row.
                    old = {(i, j): load_lanes(builder, out[i, j], masks[j]) for i, j in cells}
                    for i, j in cells:
                        total = builder.fadd(old[i, j], results[i, j])
                        store_lanes(builder, total, out[i, j], masks[j])
                with overwrites:
                    for i, j in cells:
                        store_lanes(builder, results[i, j], out[i, j], masks[j])

        _for_width(builder, columns, tile)

    two, three = (types.UniTuple(types.int64, n) for n in (2, 3))
    return types.void(like, two, three, two, three, three, types.boolean), emit


def _sum_each(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """A vector whose lane i is the sum of vectors[i]. Each step adds neighbours in two at once."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [
            builder.fadd(*(shuffle(builder, a, b, range(i, 2 * LANES, 2)) for i in (0, 1)))
            for a, b in pairs
        ]
    return vectors[0]


@intrinsic
def dot_tile(
    _: TypingContext, like: Type, c: Type, a: Type, b: Type, size: Type, add: Type
) -> Typed:
    """c[rows, columns] (+)= a[rows, depth] @ b[columns, depth]ᵀ, reading b where it lies.

    Args:
        like: arrays of the types of a and b.
        c: (address, row stride, column stride) of float32 values.
        a: (address, row stride).
        b: (address, stride from one column's values to the next one's).
        size: (rows, columns, depth in steps). A step is LANES values.
            At most DOT_ROWS by DOT_COLUMNS are computed.
        add: whether to add to c or overwrite it.
    """
    a_type = like[0].dtype
    b_type = like[1].dtype

    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        c, a, b, (rows, columns, depth) = (cgutils.unpack_tuple(builder, v) for v in args[1:5])
        at = functools.partial(offset, builder)

        def load(operand: list, dtype: Type, index: ir.Value, k: ir.Value) -> ir.Value:
            step = I64(LANES * dtype.bitwidth // 8)
            return _load_words(
                builder, at(at(operand[0], index, operand[1]), k, step), dtype, types.float32
            )

        def tile(height: int) -> None:
            row = clamped(builder, rows, height)
            column = clamped(builder, columns, DOT_COLUMNS)
            sums = [[_new_sum(builder) for _ in column] for _ in row]
            with cgutils.for_range(builder, depth) as loop:
                right = [load(b, b_type, j, loop.index) for j in column]
                for i, totals in zip(row, sums, strict=True):
                    left = load(a, a_type, i, loop.index)
                    for values, total in zip(right, totals, strict=True):
                        product = multiply_add(builder, left, values, builder.load(total))
                        builder.store(product, total)
            results = []  # All are read before any is written, as a short tile repeats its edge.
            for i, totals in zip(row, sums, strict=True):
                lanes = _sum_each(builder, [builder.load(total) for total in totals])
                for lane, j in enumerate(column):
                    out = pointer(builder, at(at(c[0], i, c[1]), j, c[2]), F32)
                    before = builder.select(args[5], builder.load(out), F32(0))
                    value = builder.extract_element(lanes, I32(lane))
                    results.append((builder.fadd(before, value), out))
            for value, out in results:
                builder.store(value, out)

        for_height(builder, rows, [height for height in (1, 2, 4) if height <= DOT_ROWS], tile)

    two, three = (types.UniTuple(types.int64, n) for n in (2, 3))
    return types.void(like, three, two, two, three, types.boolean), emit


@intrinsic
def transpose_square(_: TypingContext, like: Type, target: Type, source: Type) -> Typed:
    """Writes the transpose of LANES × LANES words. Both places are (address, row stride).

    `like` holds arrays of the target's and the source's type. If they differ, values are widened.
    """
    wanted = like[0].dtype
    stored = like[1].dtype

    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        def row(place: ir.Value, index: int) -> ir.Value:
            base, stride = cgutils.unpack_tuple(builder, place)
            return offset(builder, base, I64(index), stride)

        half = LANES // 2
        rows = [_load_words(builder, row(args[2], i), stored, wanted) for i in range(LANES)]
        for _ in range(half.bit_length()):  # log2(LANES) perfect shuffles are a transpose.
            rows = [
                shuffle(builder, rows[i], rows[i + half], lanes)
                for i in range(half)
                for lanes in (_ZIPPED[:LANES], _ZIPPED[LANES:])
            ]
        for i in range(LANES):
            builder.store(rows[i], pointer(builder, row(args[1], i), FLOATS), align=4)

    return types.void(like, *[types.UniTuple(types.int64, 2)] * 2), emit


@intrinsic
def copy_words(_: TypingContext, like: Type, target: Type, source: Type, source_row: Type) -> Typed:
    """Writes LANES words: float32 from one row, or bfloat16 zipped from two.

    `like` is as for `transpose_square`.
    """
    wanted = like[0].dtype
    stored = like[1].dtype

    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        _, target, source, source_row = args
        if wanted == BFLOAT16:
            kind = ir.VectorType(ir.IntType(16), LANES)
            rows = (source, builder.add(source, source_row))
            above, below = (builder.load(pointer(builder, row, kind), align=2) for row in rows)
            words = shuffle(builder, above, below, _ZIPPED)
        else:
            words = _load_words(builder, source, stored, wanted)
        builder.store(words, pointer(builder, target, words.type), align=4)

    return types.void(like, *[types.int64] * 3), emit
