"""The LLVM IR that reads one panel of a quantised matrix, in any format.

A panel that meets many tokens is first *unpacked*: its operands and its factors are worked out
once, and kept where they stay in the cache.
"""

import functools
import itertools
from typing import Protocol

from llvmlite import ir
from numba.core import cgutils

from moe_jax.kernels.cpu import dots
from moe_jax.kernels.cpu.dots import BYTES
from moe_jax.kernels.cpu.runtime import CACHE_LINE, FLOAT16
from moe_jax.kernels.cpu.scalar import emit_widen
from moe_jax.kernels.cpu.vectors import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTEGERS,
    LANES,
    offset,
    pointer,
    prefetch,
)
from moe_jax.quantization import Format
from moe_jax.quantization.layout import EACH_BYTE, PANEL, STEP, STEP_WORDS, planes

LONGEST_SPAN = 128
HEADER_BYTES = 16
VECTORS = range(PANEL // LANES)

_AHEAD_BYTES = 2048  # The processor's own prefetching of one stream is too slow.
_SCALE_TYPES = {"float32": F32, "float16": I16, "float8_e8m0fnu": I8}


def bytes_of(kind: ir.Type) -> int:
    return 4 if kind == F32 else kind.width // 8


class Sizes:
    """What follows from a format on this processor.

    Attributes:
        span: how many neighbours among a token's activations share a scale.
        parts: of a span, each of which has its own scale of the weights.
        block: as in the format, or 0 for a whole row.
        has_shift: whether the sum of the activations counts too.
        record: a token's bytes for a span.
        step_bytes: a panel's bytes of codes for a step.
        scale_bytes: those of its scales for a block.
        multiplier_bytes: those of its multipliers for a step.
        unpacked_bytes: an unpacked panel's for a step.
    """

    def __init__(self, format: Format) -> None:
        self.dot = dots.dot_for(format)
        scaled = format.group or format.block or LONGEST_SPAN
        value_bytes = bytes_of(self.dot.activation)
        self.span = STEP if value_bytes == 1 else max(STEP, scaled)
        self.parts = max(1, STEP // scaled)
        self.block = format.block or 0
        self.factors = 2 if format.has_offsets else 1
        self.has_shift = format.has_offsets or self.dot.bias != 0
        self.record = HEADER_BYTES + self.span * value_bytes
        self.step_bytes = format.bits * PANEL * 4
        self.scale_bytes = self.factors * PANEL * bytes_of(_SCALE_TYPES[format.scale_dtype])
        self.multiplier_bytes = self.parts * self.factors * PANEL if format.group else 0
        self.unpacked_bytes = PANEL * (STEP * value_bytes + self.parts * (1 + self.has_shift) * 4)


class Panel(Protocol):
    """Each method gives vectors for one of VECTORS of the panel's rows."""

    def fetch_ahead(self, step: ir.Value) -> None: ...

    def operands(self, step: ir.Value, word: int, vector: int) -> list[ir.Value]:
        """As the dot takes them."""

    def factors(self, step: ir.Value, part: int, vector: int) -> list[ir.Value]:
        """What multiplies the sum of the products, and any shift: what multiplies that of the
        activations. `step` is the first of a span."""


def _place(
    builder: ir.IRBuilder, address: ir.Value, kind: ir.Type, row: int, vector: int
) -> ir.Value:
    """Of a vector, among rows that each have a value for every row of the panel."""
    return pointer(builder, address, kind, row * len(VECTORS) + vector)


class Packed:
    """A panel as the matrix has it, at the addresses of its codes, scales and multipliers."""

    def __init__(self, builder: ir.IRBuilder, format: Format, addresses: list[ir.Value]) -> None:
        self._builder = builder
        self._format = format
        self._sizes = Sizes(format)
        self._codes, self._scales, self._multipliers = addresses

    def _load(self, address: ir.Value, kind: ir.Type, row: int, vector: int) -> ir.Value:
        place = _place(self._builder, address, ir.VectorType(kind, LANES), row, vector)
        return self._builder.load(place, align=1)

    def fetch_ahead(self, step: ir.Value) -> None:
        ahead = offset(self._builder, self._codes, step, I64(self._sizes.step_bytes))
        for line in range(0, self._sizes.step_bytes, CACHE_LINE):
            prefetch(self._builder, self._builder.add(ahead, I64(_AHEAD_BYTES + line)))

    def _levels(self, step: ir.Value, word: int, vector: int) -> ir.Value:
        """With the dot's bias."""
        builder = self._builder
        format = self._format
        dot = self._sizes.dot
        address = offset(builder, self._codes, step, I64(self._sizes.step_bytes))
        codes = INTEGERS(None)
        for plane in planes(format.bits):
            packed, shift = plane.place(word)
            own = builder.lshr(self._load(address, I32, packed, vector), INTEGERS(shift))
            own = builder.and_(own, INTEGERS(plane.mask * EACH_BYTE))
            codes = builder.or_(codes, builder.shl(own, INTEGERS(plane.first_bit)))
        codes = builder.bitcast(codes, BYTES)
        if format.table:
            return dots.look_up(builder, [level + dot.bias for level in format.table], codes)
        return builder.add(codes, BYTES(dot.bias - format.zero))

    def operands(self, step: ir.Value, word: int, vector: int) -> list[ir.Value]:
        return self._sizes.dot.operands(self._builder, self._levels(step, word, vector))

    def dequantise(self, target: ir.Value, target_row: ir.Value, step: ir.Value) -> None:
        """Writes a step's weights as float32 [STEP, PANEL], which is their transpose."""
        builder = self._builder
        sizes = self._sizes
        for word, vector in itertools.product(range(STEP_WORDS), VECTORS):
            scale, *shifts = self.factors(step, word * sizes.parts // STEP_WORDS, vector)
            columns = sizes.dot.columns(builder, self._levels(step, word, vector))
            for column, levels in enumerate(columns, 4 * word):
                weights = functools.reduce(builder.fadd, shifts, builder.fmul(levels, scale))
                row = offset(builder, target, I64(column), target_row)
                builder.store(weights, pointer(builder, row, FLOATS, vector), align=4)

    def _of_block(self, step: ir.Value, which: int, vector: int) -> ir.Value:
        builder = self._builder
        sizes = self._sizes
        block = builder.udiv(step, I64(sizes.block // STEP)) if sizes.block else I64(0)
        kind = _SCALE_TYPES[self._format.scale_dtype]
        address = offset(builder, self._scales, block, I64(sizes.scale_bytes))
        values = self._load(address, kind, which, vector)
        if kind == I8:  # A bare exponent.
            return builder.bitcast(
                builder.shl(builder.zext(values, INTEGERS), INTEGERS(23)), FLOATS
            )
        return emit_widen(builder, values, FLOAT16) if kind == I16 else values

    def factors(self, step: ir.Value, part: int, vector: int) -> list[ir.Value]:
        builder = self._builder
        sizes = self._sizes
        factors = []
        for which in range(sizes.factors):
            factor = self._of_block(step, which, vector)
            if self._format.group:
                address = offset(builder, self._multipliers, step, I64(sizes.multiplier_bytes))
                own = self._load(address, I8, part * sizes.factors + which, vector)
                factor = builder.fmul(factor, builder.sitofp(own, FLOATS))
            factors.append(builder.fmul(factor, FLOATS(self._format.unit * sizes.dot.unit)))
        scale, *shifts = factors
        if sizes.dot.bias:
            shifts.append(builder.fmul(scale, FLOATS(-float(sizes.dot.bias))))
        return [scale, functools.reduce(builder.fadd, shifts)] if shifts else [scale]


class Unpacked:
    """A panel in scratch memory. Each step has its operands, and then its factors."""

    def __init__(self, builder: ir.IRBuilder, format: Format, address: ir.Value) -> None:
        self._builder = builder
        self._sizes = Sizes(format)
        self._address = address

    def _places(self, step: ir.Value, kind: ir.Type, rows: range, vector: int) -> list[ir.Value]:
        address = offset(self._builder, self._address, step, I64(self._sizes.unpacked_bytes))
        return [_place(self._builder, address, kind, row, vector) for row in rows]

    def _operand_places(self, step: ir.Value, word: int, vector: int) -> list[ir.Value]:
        dot = self._sizes.dot
        count = bytes_of(dot.activation)
        return self._places(step, dot.operand, range(word * count, (word + 1) * count), vector)

    def _factor_places(self, step: ir.Value, part: int, vector: int) -> list[ir.Value]:
        count = 1 + self._sizes.has_shift
        first = STEP_WORDS * bytes_of(self._sizes.dot.activation) + part * count
        return self._places(step, FLOATS, range(first, first + count), vector)

    def fetch_ahead(self, step: ir.Value) -> None:
        pass

    def operands(self, step: ir.Value, word: int, vector: int) -> list[ir.Value]:
        return [
            self._builder.load(own, align=4) for own in self._operand_places(step, word, vector)
        ]

    def factors(self, step: ir.Value, part: int, vector: int) -> list[ir.Value]:
        return [self._builder.load(own, align=4) for own in self._factor_places(step, part, vector)]

    def fill(self, packed: Packed, steps: ir.Value) -> None:
        def store(values: list[ir.Value], places: list[ir.Value]) -> None:
            for value, place in zip(values, places, strict=True):
                self._builder.store(value, place, align=4)

        with cgutils.for_range(self._builder, steps) as loop:
            packed.fetch_ahead(loop.index)
            for own in itertools.product([loop.index], range(STEP_WORDS), VECTORS):
                store(packed.operands(*own), self._operand_places(*own))
            for own in itertools.product([loop.index], range(self._sizes.parts), VECTORS):
                store(packed.factors(*own), self._factor_places(*own))
