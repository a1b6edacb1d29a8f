"""The LLVM IR that multiplies a panel of a quantised matrix by a few tokens.

A token's activations are first quantised, a *span* of neighbours at a time. Its *record* for a span
has their scale, the sum of each part, and then the values themselves. The arithmetic for a token is
the same whatever other tokens there are.
"""

import itertools

from llvmlite import ir
from numba.core import cgutils

from moe_jax.kernels.cpu.panels import HEADER_BYTES, VECTORS, Panel, Sizes, bytes_of
from moe_jax.kernels.cpu.vectors import (
    F32,
    FLOATS,
    I32,
    I64,
    INTEGERS,
    LANES,
    align_stack,
    broadcast,
    call,
    clamped,
    for_height,
    multiply_add,
    offset,
    pointer,
    shuffle,
    store_lanes,
)
from moe_jax.quantization.layout import PANEL, STEP, STEP_WORDS

_TINY = 0x0DA24260  # The bits of 1e-30, which stands in for the largest of a span of zeros.
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest whole number in a float's low bits.

type _Sums = dict[tuple[int, int], ir.Value]  # By token, and by vector of the panel's rows.


def _rounded(builder: ir.IRBuilder, values: ir.Value, bits: int) -> tuple[ir.Value, ir.Value]:
    """Integers of so many bits, as int32, and their scale. It is finite only if they all are."""
    floats = values.type
    integers = ir.VectorType(I32, floats.count)
    # As integers, the bits of NaN are larger than those of any number.
    sizes = builder.and_(builder.bitcast(values, integers), integers(0x7FFFFFFF))
    top = call(builder, f"llvm.vector.reduce.smax.v{floats.count}i32", I32, sizes)
    top = builder.bitcast(call(builder, "llvm.smax.i32", I32, top, I32(_TINY)), F32)
    most = F32(2 ** (bits - 1) - 1)
    scaled = builder.fmul(values, broadcast(builder, builder.fdiv(most, top), floats.count))
    shifted = builder.bitcast(builder.fadd(scaled, floats(_ROUNDER)), integers)
    return builder.sub(shifted, builder.bitcast(floats(_ROUNDER), integers)), builder.fdiv(
        top, most
    )


def emit_record(builder: ir.IRBuilder, sizes: Sizes, target: ir.Value, source: ir.Value) -> None:
    """From a span of float32 values."""
    dot = sizes.dot
    values = builder.load(pointer(builder, source, ir.VectorType(F32, sizes.span)), align=4)
    scale = F32(1)
    if dot.activation != F32:
        whole, scale = _rounded(builder, values, dot.activation.width)
        length = sizes.span // sizes.parts
        for part in range(sizes.parts if sizes.has_shift else 0):
            own = shuffle(builder, whole, whole, range(part * length, (part + 1) * length))
            total = call(builder, f"llvm.vector.reduce.add.v{length}i32", I32, own)
            total = builder.fmul(builder.sitofp(total, F32), scale)
            builder.store(total, pointer(builder, target, F32, 1 + part))
        values = builder.trunc(whole, ir.VectorType(dot.activation, sizes.span))
    builder.store(scale, pointer(builder, target, F32))
    order = [first + index for first in range(0, sizes.span, 4) for index in dot.order]
    values = shuffle(builder, values, values, order)
    place = pointer(builder, builder.add(target, I64(HEADER_BYTES)), values.type)
    builder.store(values, place, align=1)


class _Tile:
    """The sums of a panel for the tokens whose records are at `records`."""

    def __init__(
        self, builder: ir.IRBuilder, sizes: Sizes, panel: Panel, records: list[ir.Value]
    ) -> None:
        self._builder = builder
        self._sizes = sizes
        self._panel = panel
        self._records = records
        self._cells = list(itertools.product(range(len(records)), VECTORS))
        self.totals = self._zeros(FLOATS)

    def _zeros(self, kind: ir.Type) -> _Sums:
        return {cell: cgutils.alloca_once_value(self._builder, kind(None)) for cell in self._cells}

    def _with_word(self, sums: _Sums, step: ir.Value, place: ir.Value, word: int) -> _Sums:
        """`place` is that of the step's activations among a token's records."""
        builder = self._builder
        sums = dict(sums)
        operands = [self._panel.operands(step, word, vector) for vector in VECTORS]
        for index, lefts in enumerate(zip(*operands, strict=True), word * len(operands[0])):
            for token, record in enumerate(self._records):
                bits = builder.load(pointer(builder, builder.add(record, place), I32, index))
                for vector, left in enumerate(lefts):
                    sums[token, vector] = self._sizes.dot.add(
                        builder, sums[token, vector], left, bits
                    )
        return sums

    def _add_words(self, sums: _Sums, step: ir.Value, place: ir.Value, words: list[int]) -> None:
        builder = self._builder
        dot = self._sizes.dot
        for run in itertools.batched(words, dot.run, strict=False):
            before = {cell: builder.load(sums[cell]) for cell in self._cells}
            own = {cell: dot.begin(total) for cell, total in before.items()}
            for word in run:
                own = self._with_word(own, step, place, word)
            for cell, total in before.items():
                builder.store(dot.end(builder, total, own[cell]), sums[cell])

    def _add_scaled(self, sums: _Sums, span: ir.Value, first_step: ir.Value, part: int) -> None:
        builder = self._builder
        factors = [self._panel.factors(first_step, part, vector) for vector in VECTORS]
        for token, vector in self._cells:
            record = offset(builder, self._records[token], span, I64(self._sizes.record))
            own_scale, own_sum = (
                broadcast(builder, builder.load(pointer(builder, record, F32, index)))
                for index in (0, 1 + part)
            )
            scale, *shifts = factors[vector]
            products = builder.load(sums[token, vector])
            products = products if products.type == FLOATS else builder.sitofp(products, FLOATS)
            total = builder.load(self.totals[token, vector])
            total = multiply_add(builder, builder.fmul(products, scale), own_scale, total)
            for shift in shifts:
                total = multiply_add(builder, shift, own_sum, total)
            builder.store(total, self.totals[token, vector])

    def add_span(self, span: ir.Value, steps: ir.Value) -> None:
        """`steps` is how many the whole row has."""
        builder = self._builder
        sizes = self._sizes
        place = offset(builder, I64(HEADER_BYTES), span, I64(sizes.record))
        step_bytes = I64(STEP * bytes_of(sizes.dot.activation))
        per_span = sizes.span // STEP
        first = builder.mul(span, I64(per_span))
        count = call(builder, "llvm.smin.i64", I64, I64(per_span), builder.sub(steps, first))
        parts = itertools.batched(range(STEP_WORDS), STEP_WORDS // sizes.parts, strict=True)
        for part, words in enumerate(parts):
            sums = self._zeros(FLOATS if sizes.dot.activation == F32 else INTEGERS)
            with cgutils.for_range(builder, count if per_span > 1 else I64(1)) as loop:
                step = builder.add(first, loop.index)
                if part == 0:
                    self._panel.fetch_ahead(step)
                # Words that are packed together are taken together.
                in_order = sorted(words, key=lambda word: word % 4)
                self._add_words(
                    sums, step, offset(builder, place, loop.index, step_bytes), in_order
                )
            self._add_scaled(sums, span, first, part)

    def store(self, places: list[ir.Value], rows: ir.Value) -> None:
        """Writes the results for so many of the panel's rows, at each token's place."""
        builder = self._builder
        width = broadcast(builder, builder.trunc(rows, I32))
        for (token, vector), total in self.totals.items():
            lanes = INTEGERS(list(range(vector * LANES, (vector + 1) * LANES)))
            mask = builder.icmp_signed("<", lanes, width)
            store_lanes(
                builder, builder.load(total), pointer(builder, places[token], FLOATS, vector), mask
            )


def emit_tile(
    builder: ir.IRBuilder,
    sizes: Sizes,
    panel: Panel,
    heights: list[int],
    arguments: list[list[ir.Value]],
) -> None:
    """The arguments are those of `quantized._multiply_tile`."""
    (out, out_row), (records, records_row), (tokens, rows, steps) = arguments
    per_span = sizes.span // STEP
    spans = builder.udiv(builder.add(steps, I64(per_span - 1)), I64(per_span))

    def emit(height: int) -> None:
        numbers = clamped(builder, tokens, height)
        tile = _Tile(
            builder, sizes, panel, [offset(builder, records, n, records_row) for n in numbers]
        )
        with cgutils.for_range(builder, spans) as loop:
            tile.add_span(loop.index, steps)
        places = [offset(builder, out, number, out_row) for number in numbers]
        with builder.if_else(builder.icmp_signed(">=", rows, I64(PANEL))) as (whole, edge):
            with whole:  # Constant masks compile to plain stores.
                tile.store(places, I64(PANEL))
            with edge:
                tile.store(places, rows)

    align_stack(builder)
    for_height(builder, tokens, heights, emit)
