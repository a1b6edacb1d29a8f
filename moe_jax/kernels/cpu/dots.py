"""The instructions that multiply a quantised weight's levels by activations, on this processor.

Each takes a vector of words, which has four levels of each of LANES rows, and four activations.
"""

import abc
from collections.abc import Sequence

from llvmlite import ir

from moe_jax.kernels.cpu.runtime import FLOAT16, PROCESSOR
from moe_jax.kernels.cpu.scalar import emit_widen
from moe_jax.kernels.cpu.vectors import (
    F32,
    FEATURES,
    FLOATS,
    I8,
    I16,
    I32,
    INTEGERS,
    LANES,
    broadcast,
    call,
    multiply_add,
    shuffle,
)
from moe_jax.quantization import Format

BYTES = ir.VectorType(I8, 4 * LANES)
_SHORTS = ir.VectorType(I16, 2 * LANES)

_IS_ARM = PROCESSOR[0].startswith(("aarch64", "arm64"))
# On macOS, LLVM lists no features, and goes by the processor's name.
_HAS_SDOT = _IS_ARM and ("+dotprod" in FEATURES or PROCESSOR[1].startswith("apple"))
_HAS_VNNI = {16: "+avx512vnni", 8: "+avxvnni"}.get(LANES) in FEATURES
_X86_NAMES = {
    (16, "+avx512bw"): ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", "avx512.pshuf.b.512"),
    (8, "+avx2"): ("avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx2.pshuf.b"),
}
_USABLE = [
    own for (lanes, feature), own in _X86_NAMES.items() if lanes == LANES and feature in FEATURES
]
_MULTIPLY_BYTES, _MULTIPLY_SHORTS, _SHUFFLE_BYTES = _USABLE[0] if _USABLE else (None,) * 3


def _sums_of_neighbours(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """The signed products within each word, summed. This is for any processor."""
    count = a.type.count
    wide = ir.VectorType(I32, count)
    each = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    per_word = count // LANES
    total = INTEGERS(None)
    for first in range(per_word):
        total = builder.add(total, shuffle(builder, each, each, range(first, count, per_word)))
    return total


def _multiply_shorts(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    if _MULTIPLY_SHORTS:
        return call(builder, f"llvm.x86.{_MULTIPLY_SHORTS}", INTEGERS, a, b)
    return _sums_of_neighbours(builder, a, b)


def _in_order(builder: ir.IRBuilder, total: ir.Value) -> ir.Value:
    """The same sum, by way of no instruction. LLVM would reorder sums until registers run out."""
    signature = ir.FunctionType(total.type, [total.type])
    return builder.asm(signature, "", "=v,0" if LANES == 16 else "=x,0", [total], side_effect=True)


def look_up(builder: ir.IRBuilder, table: Sequence[int], codes: ir.Value) -> ir.Value:
    """Each byte of `codes` through a table of 16 bytes."""
    entries = BYTES([*table] * (LANES // 4))
    if _SHUFFLE_BYTES:
        return call(builder, f"llvm.x86.{_SHUFFLE_BYTES}", BYTES, entries, codes)
    if _IS_ARM:
        return call(builder, "llvm.aarch64.neon.tbl1.v16i8", BYTES, entries, codes)
    found = BYTES(None)
    for lane in map(I32, range(BYTES.count)):
        entry = builder.extract_element(entries, builder.extract_element(codes, lane))
        found = builder.insert_element(found, entry, lane)
    return found


class Dot(abc.ABC):
    """One way to multiply.

    Attributes:
        activation: the type that activations are quantised to.
        order: in which each four of them lie.
        operand: the type of what `operands` gives.
        run: how many words may be added between `begin` and `end`.
        bias: is added to each level first.
        unit: is to be multiplied into the result.
    """

    activation: ir.Type
    order = (0, 1, 2, 3)
    operand = BYTES
    run = 8
    bias = 0
    unit = 1.0

    def operands(self, builder: ir.IRBuilder, levels: ir.Value) -> list[ir.Value]:
        """What each 32 bits of the four activations are multiplied by."""
        return [levels]

    def columns(self, builder: ir.IRBuilder, levels: ir.Value) -> list[ir.Value]:
        """Each of a word's four levels, as floats."""
        words = builder.bitcast(levels, INTEGERS)
        shift_down = builder.lshr if self.bias else builder.ashr  # A bias makes them unsigned.
        at_top = (builder.shl(words, INTEGERS(shift)) for shift in (24, 16, 8, 0))
        return [builder.sitofp(shift_down(own, INTEGERS(24)), FLOATS) for own in at_top]

    @abc.abstractmethod
    def add(
        self, builder: ir.IRBuilder, total: ir.Value, left: ir.Value, word: ir.Value
    ) -> ir.Value:
        """Adds the products of an operand and 32 bits of activations."""

    def begin(self, total: ir.Value) -> ir.Value:
        """What to add a run of words to."""
        return total

    def end(self, builder: ir.IRBuilder, total: ir.Value, run: ir.Value) -> ir.Value:
        """The total after that run."""
        return run


class _Bytes(Dot):
    """Four products of bytes in one instruction: VNNI's `vpdpbusd`, or ARM's `sdot`."""

    activation = I8

    def __init__(self, lowest: int) -> None:
        self.bias = -lowest if _HAS_VNNI else 0  # That takes its left operand as unsigned.

    def add(
        self, builder: ir.IRBuilder, total: ir.Value, left: ir.Value, word: ir.Value
    ) -> ir.Value:
        right = broadcast(builder, word)
        if _HAS_VNNI:
            # LLVM upgrades this older form, whose operands are words.
            name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
            return call(builder, name, INTEGERS, total, builder.bitcast(left, INTEGERS), right)
        right = builder.bitcast(right, BYTES)
        if _HAS_SDOT:
            return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTEGERS, total, left, right)
        return builder.add(total, _sums_of_neighbours(builder, left, right))


class _SmallBytes(Dot):
    """AVX2 multiplies bytes into 16-bit sums, which hold several words if the levels are small."""

    activation = I8

    def __init__(self, lowest: int, highest: int) -> None:
        self.bias = -lowest
        fitting = (2**15 - 1) // (2 * 127 * (highest - lowest))
        self.run = min(8, 1 << fitting.bit_length() - 1)

    def add(
        self, builder: ir.IRBuilder, total: ir.Value, left: ir.Value, word: ir.Value
    ) -> ir.Value:
        right = builder.bitcast(broadcast(builder, word), BYTES)
        products = call(builder, f"llvm.x86.{_MULTIPLY_BYTES}", _SHORTS, left, right)
        return _in_order(builder, builder.add(total, products))

    def begin(self, total: ir.Value) -> ir.Value:
        return _SHORTS(None)

    def end(self, builder: ir.IRBuilder, total: ir.Value, run: ir.Value) -> ir.Value:
        return builder.add(total, _multiply_shorts(builder, run, _SHORTS(1)))


class _Shorts(Dot):
    """Levels of a whole byte, widened to meet 16-bit activations."""

    activation = I16
    order = (0, 2, 1, 3)
    operand = _SHORTS

    def operands(self, builder: ir.IRBuilder, levels: ir.Value) -> list[ir.Value]:
        pairs = builder.bitcast(levels, _SHORTS)
        return [builder.ashr(high, _SHORTS(8)) for high in (builder.shl(pairs, _SHORTS(8)), pairs)]

    def add(
        self, builder: ir.IRBuilder, total: ir.Value, left: ir.Value, word: ir.Value
    ) -> ir.Value:
        right = builder.bitcast(broadcast(builder, word), _SHORTS)
        return _in_order(builder, builder.add(total, _multiply_shorts(builder, left, right)))


class _Floats(Dot):
    """float8 codes. One bit lower, their bits are those of a float16 that is 256 times smaller."""

    activation = F32
    operand = FLOATS
    unit = 256.0

    def operands(self, builder: ir.IRBuilder, levels: ir.Value) -> list[ir.Value]:
        halves = ir.VectorType(I16, LANES)
        columns = (shuffle(builder, levels, levels, range(i, BYTES.count, 4)) for i in range(4))
        shifted = (builder.shl(builder.sext(column, halves), halves(7)) for column in columns)
        return [emit_widen(builder, builder.and_(own, halves(0xBFFF)), FLOAT16) for own in shifted]

    columns = operands

    def add(
        self, builder: ir.IRBuilder, total: ir.Value, left: ir.Value, word: ir.Value
    ) -> ir.Value:
        return multiply_add(builder, left, broadcast(builder, builder.bitcast(word, F32)), total)


def dot_for(format: Format) -> Dot:
    if format.is_float:
        return _Floats()
    first = -128 if format.bits == 8 else -format.zero
    levels = format.table or range(first, first + 2**format.bits)
    lowest = min(levels)
    highest = max(levels)
    # Coarse activations would add as much error as int8's own weights have.
    if format.block is None and _MULTIPLY_SHORTS:
        return _Shorts()
    if _HAS_VNNI or _HAS_SDOT:
        return _Bytes(lowest)
    if _MULTIPLY_BYTES and highest - lowest < 128:
        return _SmallBytes(lowest, highest)
    return _Shorts() if _MULTIPLY_SHORTS else _Bytes(lowest)
