"""Single-threaded products of float32 tokens and a quantised matrix, compiled by format."""

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import models, register_model

from moe_jax.kernels.cpu import matmul, tiles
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
from moe_jax.kernels.cpu.panels import HEADER_BYTES, LONGEST_SPAN, Packed, Sizes, Unpacked
from moe_jax.kernels.cpu.runtime import (
    CACHE_LINE,
    address,
    array_at,
    ceil_divide,
    floats_at,
    helper,
    intrinsic,
)
from moe_jax.kernels.cpu.vectors import LANES
from moe_jax.quantization import Format
from moe_jax.quantization.layout import PANEL, STEP

_CHUNK_BYTES = 5 << 16  # So many bytes of activations stay in L2 while the panels pass.
# The tokens in a tile, whose sums must fit in the registers. Unpacking needs some of those too.
_PACKED_HEIGHTS = {16: [1, 2, 4, 8], 8: [1, 2, 4], 4: [1, 2]}[LANES]
_UNPACKED_HEIGHTS = {16: [4, 12], 8: [2, 4, 6], 4: [2, 3]}[LANES]
_PACKED_HEIGHT = _PACKED_HEIGHTS[-1]
_UNPACKED_HEIGHT = _UNPACKED_HEIGHTS[-1]
_FEW_TOKENS = 8  # So few do not repay unpacking.
# For the transposed product, a matrix is dequantised this many rows and columns at a time.
_BLOCK_ROWS = 256
_BLOCK_COLUMNS = 128
_BLOCK_SHAPE = padded(_BLOCK_COLUMNS, _BLOCK_ROWS).shape
TRANSPOSED_SCRATCH_BYTES = matmul.PRODUCT_SCRATCH_BYTES + 4 * _BLOCK_SHAPE[0] * _BLOCK_SHAPE[1]


class OfFormat(numba.types.Type):
    """The type of an argument that only says what to compile for."""

    def __init__(self, format: Format) -> None:
        self.format = format
        super().__init__(f"OfFormat({vars(format)})")


register_model(OfFormat)(models.OpaqueModel)


def scratch_bytes(depth: int) -> int:
    """For a product in any format: a span, an unpacked panel and the tokens' records."""
    row = -(-depth // LONGEST_SPAN) * 4 * (LONGEST_SPAN + HEADER_BYTES)
    return 4 * LONGEST_SPAN + CACHE_LINE + PANEL * row + max(_CHUNK_BYTES, _UNPACKED_HEIGHT * row)


@intrinsic
def _size(_: TypingContext, kind: Type, name: Type) -> Typed | None:
    """An attribute of the format's `Sizes`, as a constant."""
    if not isinstance(name, numba.types.StringLiteral):
        return None  # Numba then tries again, with the name as a literal.
    value = ir.IntType(64)(getattr(Sizes(kind.format), name.literal_value))
    return numba.int64(kind, name), lambda *_: value


@intrinsic
def _write_record(_: TypingContext, kind: Type, target: Type, source: Type) -> Typed:
    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        tiles.emit_record(builder, Sizes(kind.format), args[1], args[2])

    return numba.void(kind, numba.int64, numba.int64), emit


@intrinsic
def _unpack(_: TypingContext, kind: Type, target: Type, panel: Type, steps: Type) -> Typed:
    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        packed = Packed(builder, kind.format, cgutils.unpack_tuple(builder, args[2]))
        Unpacked(builder, kind.format, args[1]).fill(packed, args[3])

    return numba.void(kind, numba.int64, panel, numba.int64), emit


@intrinsic
def _dequantise(_: TypingContext, kind: Type, target: Type, panel: Type, step: Type) -> Typed:
    """`target` is (address, row stride)."""

    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        packed = Packed(builder, kind.format, cgutils.unpack_tuple(builder, args[2]))
        place, row_stride = cgutils.unpack_tuple(builder, args[1])
        packed.dequantise(place, row_stride, args[3])

    return numba.void(kind, numba.types.UniTuple(numba.int64, 2), panel, numba.int64), emit


@intrinsic
def _multiply_tile(
    _: TypingContext, kind: Type, panel: Type, out: Type, records: Type, size: Type
) -> Typed:
    """out[tokens, rows] = the first few tokens times a panel's rows.

    Args:
        kind: of the format.
        panel: the addresses of its codes, scales and multipliers, or one where it is unpacked.
        out: (address, row stride) of float32 values.
        records: (address, stride from one token's to the next one's).
        size: (tokens, rows, steps). Tokens and rows past a tile are left alone.
    """

    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        sizes = Sizes(kind.format)
        arguments = [cgutils.unpack_tuple(builder, values) for values in args[2:]]
        if panel == numba.int64:
            unpacked = Unpacked(builder, kind.format, args[1])
            tiles.emit_tile(builder, sizes, unpacked, _UNPACKED_HEIGHTS, arguments)
        else:
            packed = Packed(builder, kind.format, cgutils.unpack_tuple(builder, args[1]))
            tiles.emit_tile(builder, sizes, packed, _PACKED_HEIGHTS, arguments)

    two, three = (numba.types.UniTuple(numba.int64, n) for n in (2, 3))
    return numba.void(kind, panel, two, two, three), emit


@helper
def _write_records(kind: OfFormat, target: int, row: np.ndarray, spare: np.ndarray) -> None:
    span = _size(kind, "span")
    for first in range(0, len(row), span):
        source = address(row) + 4 * first
        if first + span > len(row):
            source = address(spare)
            for j in range(span):
                spare[j] = row[first + j] if first + j < len(row) else 0
        _write_record(kind, target + first // span * _size(kind, "record"), source)


@helper
def _panel_at(kind: OfFormat, arrays: tuple[int, int, int], row: int, depth: int) -> tuple:
    """The addresses of the codes, scales and multipliers of the panel that this row begins."""
    steps = ceil_divide(depth, STEP)
    blocks = ceil_divide(depth, _size(kind, "block") or depth)
    number = row // PANEL
    return (
        arrays[0] + number * steps * _size(kind, "step_bytes"),
        arrays[1] + number * blocks * _size(kind, "scale_bytes"),
        arrays[2] + number * steps * _size(kind, "multiplier_bytes"),
    )


def product(
    out: Pointer,
    out_row: int,
    x_values: Pointer,
    x_row: int,
    tokens: int,
    rows: int,
    depth: int,
    first_row: int,
    scratch: Pointer,
    kind: OfFormat,
    codes: int,
    scales: int,
    multipliers: int,
) -> None:
    """As `weights.multiply` calls it."""
    x = array_at(x_values, (tokens, x_row))
    results = array_at(out, (tokens, out_row))
    steps = ceil_divide(depth, STEP)
    spare = array_at(scratch, (LONGEST_SPAN,))
    unpacked = CACHE_LINE * ceil_divide(address(spare) + spare.nbytes, CACHE_LINE)
    records = unpacked + steps * _size(kind, "unpacked_bytes")
    records_row = ceil_divide(depth, _size(kind, "span")) * _size(kind, "record")
    all_tiles = ceil_divide(tokens, _UNPACKED_HEIGHT)
    chunks = ceil_divide(all_tiles, max(1, _CHUNK_BYTES // (_UNPACKED_HEIGHT * records_row)))
    chunk = _UNPACKED_HEIGHT * ceil_divide(all_tiles, chunks)
    for first in range(0, tokens, chunk):
        count = min(chunk, tokens - first)
        for token in range(count):
            _write_records(kind, records + token * records_row, x[first + token][:depth], spare)
        is_few = count <= _FEW_TOKENS
        for row in range(0, rows, PANEL):
            panel = _panel_at(kind, (codes, scales, multipliers), first_row + row, depth)
            if not is_few:
                _unpack(kind, unpacked, panel, steps)
            for token in range(0, count, _PACKED_HEIGHT if is_few else _UNPACKED_HEIGHT):
                target = (address(results[first + token]) + 4 * row, 4 * out_row)
                source = (records + token * records_row, records_row)
                size = (count - token, rows - row, steps)
                if is_few:
                    _multiply_tile(kind, panel, target, source, size)
                else:
                    _multiply_tile(kind, unpacked, target, source, size)


def transposed_product(
    out: Pointer,
    out_row: int,
    x_values: Pointer,
    x_row: int,
    tokens: int,
    rows: int,
    depth: int,
    first_row: int,
    first_column: int,
    columns: int,
    add: int,
    scratch: Pointer,
    kind: OfFormat,
    codes: int,
    scales: int,
    multipliers: int,
) -> None:
    """As `weights.multiply_transposed` calls it. The tokens stay in float32."""
    x = array_at(x_values, (tokens, x_row))
    results = array_at(out, (tokens, out_row))[:, :columns]
    packed = array_at(scratch, matmul.PACKED_SHAPE)
    floats = floats_at(address(packed) + packed.nbytes, _BLOCK_SHAPE[0] * _BLOCK_SHAPE[1])
    block = floats.reshape(_BLOCK_SHAPE)
    for top in range(0, rows, _BLOCK_ROWS):
        height = min(_BLOCK_ROWS, rows - top)
        for left in range(0, columns, _BLOCK_COLUMNS):
            width = min(_BLOCK_COLUMNS, columns - left)
            for row in range(0, height, PANEL):
                panel = _panel_at(kind, (codes, scales, multipliers), first_row + top + row, depth)
                for column in range(0, width, STEP):
                    target = address(block[column]) + 4 * row, block.strides[0]
                    _dequantise(kind, target, panel, (first_column + left + column) // STEP)
            matmul.matmul(
                results[:, left : left + width],
                x[:, top : top + height],
                block[:width, :height].T,
                add != 0 or top > 0,
                (packed, packed),
            )
