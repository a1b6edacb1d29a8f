"""Arithmetic on single values, written so that LLVM vectorises the loops that use it."""

import functools
import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from moe_jax.kernels.cpu.numba_types import Context, Signature, Type, Typed, TypingContext, Values
from moe_jax.kernels.cpu.runtime import BFLOAT16, FLOAT16, helper, intrinsic

_I32 = ir.IntType(32)
_F32 = ir.FloatType()
Float = np.float32
ONE = Float(1)

_LOG2_E = np.float32(math.log2(math.e))
_LN2_HIGH = np.float32(355 / 512)  # So few bits that its product with the exponent is exact.
_LN2_LOW = np.float32(math.log(2) - 355 / 512)
_TAYLOR = tuple(np.float32(1 / math.factorial(n)) for n in range(7, -1, -1))


def emit_widen(builder: ir.IRBuilder, value: ir.Value, dtype: types.Type) -> ir.Value:
    """One value or a vector as float32."""

    def like(kind: ir.Type) -> ir.Type:
        is_vector = isinstance(value.type, ir.VectorType)
        return ir.VectorType(kind, value.type.count) if is_vector else kind

    if dtype == FLOAT16:
        return builder.fpext(builder.bitcast(value, like(ir.HalfType())), like(_F32))
    if dtype == BFLOAT16:
        return builder.bitcast(
            builder.shl(builder.zext(value, like(_I32)), like(_I32)(16)), like(_F32)
        )
    return value


@intrinsic
def widen(_: TypingContext, value: Type) -> Typed:
    def emit(
        _context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
    ) -> ir.Value:
        return emit_widen(builder, args[0], value)

    return types.float32(value), emit


@intrinsic
def narrow(_: TypingContext, value: Type, like: Type) -> Typed:
    """A float32 in the type of the array `like`, rounded to nearest even. It keeps NaN."""

    def emit(
        _context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
    ) -> ir.Value:
        if like.dtype == types.float32:
            return args[0]
        bits = builder.bitcast(args[0], _I32)
        odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        return builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), ir.IntType(16))

    return like.dtype(types.float32, like), emit


@intrinsic
def _power_of_two(_: TypingContext, exponent: Type) -> Typed:
    def emit(
        _context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
    ) -> ir.Value:
        # Adding 2²³ leaves the biased exponent in the low bits. Unlike a cast, it allows NaN.
        biased = builder.bitcast(builder.fadd(args[0], _F32(2**23 + 127)), _I32)
        return builder.bitcast(builder.shl(biased, _I32(23)), _F32)

    return types.float32(types.float32), emit


@intrinsic
def add_in_any_order(_: TypingContext, total: Type, value: Type) -> Typed:
    """A sum that LLVM may reorder, as it must to vectorise a reduction."""

    def emit(
        _context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
    ) -> ir.Value:
        return builder.fadd(*args, flags=["reassoc"])

    return types.float32(types.float32, types.float32), emit


@intrinsic
def maximum(_: TypingContext, a: Type, b: Type) -> Typed:
    """The larger value, ignoring NaN, in a form that vectorises as a reduction."""

    def emit(
        _context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
    ) -> ir.Value:
        signature = ir.FunctionType(_F32, [_F32, _F32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.maximumnum.f32")
        return builder.call(function, args)

    return types.float32(types.float32, types.float32), emit


@functools.partial(helper, fastmath={"contract"}, forceinline=True)
def exp(x: Float) -> Float:
    """eˣ to float32 precision, and exactly 0 for x under -88. NumPy's would not vectorise."""
    z = np.float32(-88) if x < -88 else np.float32(89) if x > 89 else x
    n = np.rint(z * _LOG2_E)
    rest = z - n * _LN2_HIGH - n * _LN2_LOW
    series = np.float32(0)
    for coefficient in _TAYLOR:
        series = series * rest + coefficient
    return series * _power_of_two(n)


@functools.partial(helper, forceinline=True)
def sigmoid(x: Float) -> Float:
    return ONE / (ONE + exp(-x))
