"""This processor's vectors, and the small pieces of LLVM IR that all vector code shares."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils

from moe_jax.kernels.cpu.runtime import PROCESSOR

FEATURES = PROCESSOR[2].split(",")
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
INTEGERS = ir.VectorType(I32, LANES)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def pointer(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type, index: int = 0) -> ir.Value:
    return builder.gep(builder.inttoptr(address, kind.as_pointer()), [I64(index)])


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    vector = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    return shuffle(builder, builder.insert_element(vector, scalar, I32(0)), vector, [0] * lanes)


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, total)


def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    line = pointer(builder, address, I8)
    read = I32(0)
    into_l2 = I32(2)
    data = I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, into_l2, data)


def align_stack(builder: ir.IRBuilder) -> None:
    """Or LLVM may spill vectors across cache lines, which takes several times as long."""
    room = cgutils.alloca_once(builder, FLOATS)
    room.align = 64
    signature = ir.FunctionType(ir.VoidType(), [room.type])
    builder.asm(signature, "", "r", [room], side_effect=True)


def offset(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
    return builder.add(base, builder.mul(index, stride))


def clamped(builder: ir.IRBuilder, count: ir.Value, size: int) -> list[ir.Value]:
    """0 to size - 1. A short tile repeats its last row, so no code is needed for that edge."""
    last = builder.sub(count, I64(1))
    return [call(builder, "llvm.smin.i64", I64, I64(i), last) for i in range(size)]


def for_height(
    builder: ir.IRBuilder, count: ir.Value, heights: list[int], emit: Callable[[int], None]
) -> None:
    """Emits each height, and runs the lowest that has room for `count`, or else the last."""
    lowest, *higher = heights
    if not higher:
        emit(lowest)
        return
    with builder.if_else(builder.icmp_signed(">", count, I64(lowest))) as (more, fits):
        with more:
            for_height(builder, count, higher, emit)
        with fits:
            emit(lowest)


def load_lanes(builder: ir.IRBuilder, place: ir.Value, mask: ir.Value) -> ir.Value:
    name = f"llvm.masked.load.v{LANES}f32.p0"
    return call(builder, name, FLOATS, place, I32(4), mask, FLOATS(None))


def store_lanes(builder: ir.IRBuilder, value: ir.Value, place: ir.Value, mask: ir.Value) -> None:
    call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, place, I32(4), mask)
