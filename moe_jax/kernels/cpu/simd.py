"""The vector instructions that Numba cannot express, as LLVM IR sized for this CPU.

A *word* is 32 bits: one float32, or two bfloat16 or int16 values that are neighbours along the
summed axis. Counting in words lets one matrix product serve all three. Addresses and strides are
bytes.
"""

import functools
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils

from moe_jax.kernels.cpu.numba_types import Context, Signature, Type, Typed, TypingContext, Values
from moe_jax.kernels.cpu.runtime import BFLOAT16, PROCESSOR, intrinsic
from moe_jax.kernels.cpu.scalar import emit_widen

_FEATURES = PROCESSOR[2].split(",")
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
# The instruction that multiplies int16 values and adds neighbours, where LLVM has a name for it.
_PAIRED_SUM = None
if "+avx512bw" in _FEATURES:
    _PAIRED_SUM = "llvm.x86.avx512.pmaddw.d.512"
elif "+avx2" in _FEATURES and LANES == 8:
    _PAIRED_SUM = "llvm.x86.avx2.pmadd.wd"

# A tile's sums, one row of its right operand and a broadcast word must fit in the registers.
_TILE_VECTORS = 4 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 2
TILE_ROWS = 6
TILE_COLUMNS = _TILE_VECTORS * LANES
DOT_ROWS = _TILE_VECTORS
DOT_COLUMNS = 4

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_F32 = ir.FloatType()
_FLOATS = ir.VectorType(_F32, LANES)
_INTEGERS = ir.VectorType(_I32, LANES)
_ZIPPED = [i // 2 + i % 2 * LANES for i in range(2 * LANES)]  # a0 b0 a1 b1 ...


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _pointer(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type, index: int = 0) -> ir.Value:
    return builder.gep(builder.inttoptr(address, kind.as_pointer()), [_I64(index)])


def _shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    vector = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return _shuffle(builder, builder.insert_element(vector, scalar, _I32(0)), vector, [0] * LANES)


def _multiply_add(
    builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value, dtype: types.Type
) -> ir.Value:
    """Adds the products of words of `dtype`. Those of int16 are summed as int32."""
    if dtype == types.float32:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, total)
    if dtype == BFLOAT16:
        # llvmlite has no bfloat type; LLVM upgrades this older, integer form of the intrinsic.
        a, b = (builder.bitcast(words, _INTEGERS) for words in (a, b))
        return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, a, b)
    a, b = (builder.bitcast(words, ir.VectorType(ir.IntType(16), 2 * LANES)) for words in (a, b))
    if _PAIRED_SUM:
        pairs = _call(builder, _PAIRED_SUM, _INTEGERS, a, b)
    else:
        each = builder.mul(*(builder.sext(v, ir.VectorType(_I32, 2 * LANES)) for v in (a, b)))
        pairs = builder.add(
            *(_shuffle(builder, each, each, range(i, 2 * LANES, 2)) for i in (0, 1))
        )
    return builder.add(total, pairs)


def _new_sum(builder: ir.IRBuilder, dtype: types.Type) -> ir.Value:
    return cgutils.alloca_once_value(
        builder, (_INTEGERS if dtype == types.int16 else _FLOATS)(None)
    )


def _read_sum(builder: ir.IRBuilder, place: ir.Value) -> ir.Value:
    total = builder.load(place)
    return total if total.type == _FLOATS else builder.sitofp(total, _FLOATS)


def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    line = _pointer(builder, address, ir.IntType(8))
    read = _I32(0)
    into_l2 = _I32(2)
    data = _I32(1)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, into_l2, data)


def _load_words(builder: ir.IRBuilder, address: ir.Value, stored: Type, wanted: Type) -> ir.Value:
    """LANES words of the `wanted` type, from values of that type or a narrower one."""
    if stored == wanted:
        return builder.load(_pointer(builder, address, _FLOATS), align=2)
    count = LANES * 32 // wanted.bitwidth
    kind = ir.VectorType(ir.IntType(stored.bitwidth), count)
    values = builder.load(_pointer(builder, address, kind), align=1)
    if wanted == types.int16:
        return builder.bitcast(builder.sext(values, ir.VectorType(ir.IntType(16), count)), _FLOATS)
    return emit_widen(builder, values, stored)


def _at(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
    return builder.add(base, builder.mul(index, stride))


def _clamped(builder: ir.IRBuilder, count: ir.Value, size: int) -> list[ir.Value]:
    """0 to size - 1. A short tile repeats its last row, so no code is needed for that edge."""
    last = builder.sub(count, _I64(1))
    return [_call(builder, "llvm.smin.i64", _I64, _I64(i), last) for i in range(size)]


def _load_lanes(builder: ir.IRBuilder, pointer: ir.Value, mask: ir.Value) -> ir.Value:
    name = f"llvm.masked.load.v{LANES}f32.p0"
    return _call(builder, name, _FLOATS, pointer, _I32(4), mask, _FLOATS(None))


def _store_lanes(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value, mask: ir.Value) -> None:
    _call(
        builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, _I32(4), mask
    )


def _for_width(builder: ir.IRBuilder, columns: ir.Value, tile: Callable[[list], None]) -> None:
    """Emits `tile(masks)`, with a mask per vector, for a whole, a wide and a narrow tile."""
    width = _broadcast(builder, builder.trunc(columns, _I32))
    lanes = [width.type(list(range(j, j + LANES))) for j in range(0, TILE_COLUMNS, LANES)]
    masks = [builder.icmp_signed("<", lane, width) for lane in lanes]
    with builder.if_else(builder.icmp_signed(">=", columns, _I64(TILE_COLUMNS))) as (whole, edge):
        with whole:  # Constant masks compile to plain loads and stores.
            tile([masks[0].type([1] * LANES)] * len(masks))
        with edge:
            is_wide = builder.icmp_signed(">", columns, _I64(TILE_COLUMNS // 2))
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
        at = functools.partial(_at, builder)
        row = _clamped(builder, rows, TILE_ROWS)

        def tile(masks: list[ir.Value]) -> None:
            vectors = range(len(masks))
            cells = [(i, j) for i in range(TILE_ROWS) for j in vectors]
            sums = {cell: _new_sum(builder, like.dtype) for cell in cells}
            out = {(i, j): _pointer(builder, at(c, row[i], c_row), _FLOATS, j) for i, j in cells}
            with cgutils.for_range(builder, depth) as loop:
                k = loop.index
                line = builder.lshr(builder.mul(k, ahead[2]), _I64(8))
                _prefetch(builder, at(ahead[0], line, ahead[1]))
                right = [_pointer(builder, at(b, k, b_row), _FLOATS, j) for j in vectors]
                right = [builder.load(pointer, align=4) for pointer in right]
                for i in range(TILE_ROWS):
                    word = _pointer(builder, at(at(a, row[i], a_row), k, a_step), _F32)
                    left = _broadcast(builder, builder.load(word, align=2))
                    for j in vectors:
                        total = builder.load(sums[i, j])
                        total = _multiply_add(builder, total, left, right[j], like.dtype)
                        builder.store(total, sums[i, j])
            results = {cell: _read_sum(builder, sums[cell]) for cell in cells}
            with builder.if_else(args[6]) as (adds, overwrites):
                with adds:  # All are read first, since a short tile repeats its last row.
                    old = {(i, j): _load_lanes(builder, out[i, j], masks[j]) for i, j in cells}
                    for i, j in cells:
                        total = builder.fadd(old[i, j], results[i, j])
                        _store_lanes(builder, total, out[i, j], masks[j])
                with overwrites:
                    for i, j in cells:
                        _store_lanes(builder, results[i, j], out[i, j], masks[j])

        _for_width(builder, columns, tile)

    two, three = (types.UniTuple(types.int64, n) for n in (2, 3))
    return types.void(like, two, three, two, three, three, types.boolean), emit


def _sum_each(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """A vector whose lane i is the sum of vectors[i]. Each step adds neighbours in two at once."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [
            builder.fadd(*(_shuffle(builder, a, b, range(i, 2 * LANES, 2)) for i in (0, 1)))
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
        size: (rows, columns, depth in steps). A step is LANES values, or twice as many of int16.
            At most DOT_ROWS by DOT_COLUMNS are computed.
        add: whether to add to c or overwrite it.
    """
    a_type = like[0].dtype
    b_type = like[1].dtype
    word = a_type if a_type == types.int16 else types.float32

    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        c, a, b, (rows, columns, depth) = (cgutils.unpack_tuple(builder, v) for v in args[1:5])
        at = functools.partial(_at, builder)

        def load(operand: list, dtype: Type, index: ir.Value, k: ir.Value) -> ir.Value:
            step = _I64(4 * LANES * dtype.bitwidth // word.bitwidth)
            return _load_words(builder, at(at(operand[0], index, operand[1]), k, step), dtype, word)

        def tile(height: int) -> None:
            row = _clamped(builder, rows, height)
            column = _clamped(builder, columns, DOT_COLUMNS)
            sums = [[_new_sum(builder, word) for _ in column] for _ in row]
            with cgutils.for_range(builder, depth) as loop:
                right = [load(b, b_type, j, loop.index) for j in column]
                for i, totals in zip(row, sums, strict=True):
                    left = load(a, a_type, i, loop.index)
                    for values, total in zip(right, totals, strict=True):
                        product = _multiply_add(builder, builder.load(total), left, values, word)
                        builder.store(product, total)
            results = []  # All are read before any is written, as a short tile repeats its edge.
            for i, totals in zip(row, sums, strict=True):
                lanes = _sum_each(builder, [_read_sum(builder, total) for total in totals])
                for lane, j in enumerate(column):
                    out = _pointer(builder, at(at(c[0], i, c[1]), j, c[2]), _F32)
                    before = builder.select(args[5], builder.load(out), _F32(0))
                    value = builder.extract_element(lanes, _I32(lane))
                    results.append((builder.fadd(before, value), out))
            for value, out in results:
                builder.store(value, out)

        def lowest_that_fits(height: int) -> None:
            if height == DOT_ROWS:
                return tile(height)
            with builder.if_else(builder.icmp_signed(">", rows, _I64(height))) as (more, fits):
                with more:
                    lowest_that_fits(2 * height)
                with fits:
                    tile(height)

        lowest_that_fits(1)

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
            return _at(builder, base, _I64(index), stride)

        half = LANES // 2
        rows = [_load_words(builder, row(args[2], i), stored, wanted) for i in range(LANES)]
        for _ in range(half.bit_length()):  # log2(LANES) perfect shuffles are a transpose.
            rows = [
                _shuffle(builder, rows[i], rows[i + half], lanes)
                for i in range(half)
                for lanes in (_ZIPPED[:LANES], _ZIPPED[LANES:])
            ]
        for i in range(LANES):
            builder.store(rows[i], _pointer(builder, row(args[1], i), _FLOATS), align=4)

    return types.void(like, *[types.UniTuple(types.int64, 2)] * 2), emit


@intrinsic
def copy_words(_: TypingContext, like: Type, target: Type, source: Type, source_row: Type) -> Typed:
    """Writes LANES words: from one row of float32, or zipped from two rows of bfloat16."""
    paired = like.dtype == BFLOAT16

    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        _, target, source, source_row = args
        kind = ir.VectorType(ir.IntType(16), LANES) if paired else _FLOATS
        words = builder.load(_pointer(builder, source, kind), align=2)
        if paired:
            below = builder.load(_pointer(builder, builder.add(source, source_row), kind), align=2)
            words = _shuffle(builder, words, below, _ZIPPED)
        builder.store(words, _pointer(builder, target, words.type), align=4)

    return types.void(like, *[types.int64] * 3), emit
