"""How kernels are compiled, and the few low-level operations that they share."""

import contextlib
import functools
import logging
import threading
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numba.extending
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.np.arrayobj import populate_array

from moe_jax.kernels.cpu.numba_types import Context, Signature, Type, Typed, TypingContext, Values

log = logging.getLogger(__name__)

_QUIET_SECONDS = 2
CACHE_LINE = 64
# Numba has no 16-bit floats, so their bits go by integer types. bfloat16 is one that NumPy knows.
BFLOAT16 = numba.uint16
FLOAT16 = numba.types.Integer("float16_bits", bitwidth=16, signed=False)
PROCESSOR: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()

_FOLDER = Path(__file__).parent
_LAYOUT = _FOLDER.parents[1] / "quantization" / "layout.py"
_SOURCES = b"".join(path.read_bytes() for path in [*sorted(_FOLDER.glob("*.py")), _LAYOUT])

# Kernels never allocate. Without reference counts they compile faster and slicing is free.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}

# Numba's own annotations count an intrinsic's typing context among its arguments.
intrinsic: Callable[..., Callable[..., Any]] = numba.extending.intrinsic


def helper(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles a function that only other compiled functions call."""
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(**OPTIONS, **options)(function)


@functools.cache
def _say_why() -> None:
    log.info("Compiling CPU kernels, which later runs will reuse")


class _ForgivingCache(FunctionCache):
    """Numba's own cache fails a compilation if one of its files is damaged or its disk is full."""

    def load_overload(self, sig: Signature, target_context: Context) -> CompileResult | None:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # A damaged file may raise anything.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Signature, data: CompileResult) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:  # It reads its index first, which may still be damaged.
            _say_not_saved(self.cache_path, getattr(error, "strerror", None) or "it is damaged")


@functools.cache
def _say_not_saved(folder: str, cause: str) -> None:
    log.warning("Cannot keep compiled kernels in %s: %s; NUMBA_CACHE_DIR moves it", folder, cause)


@functools.cache
def compile_to_c(function: Callable[..., object], signature: Signature) -> CFunc:
    """`function` with the C calling convention, at `.address`. It is cached on disk."""
    # Numba's cache watches only a function's own file, and processes that add variants of one
    # function at once can mix them up. So each variant of each version has a name of its own.
    variant = zlib.crc32(f"{signature}{PROCESSOR}".encode() + _SOURCES)
    named = types.FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{variant:08x}"
    compiled = CFunc(named, (signature.args, signature.return_type), locals={}, options=OPTIONS)
    with contextlib.suppress(RuntimeError):  # No folder to cache in, as in a read-only container.
        compiled._cache = _ForgivingCache(named)  # type: ignore[attr-defined]
    notice = threading.Timer(_QUIET_SECONDS, _say_why)  # Reading the cache is over by then.
    notice.start()
    try:
        compiled.compile()
    finally:
        notice.cancel()
    return compiled


@helper
def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


@helper
def address(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


def emit_array(
    context: Context,
    builder: ir.IRBuilder,
    kind: Type,
    at: ir.Value,
    shape: Values,
    skip: ir.Value | None = None,
) -> ir.Value:
    """An array of `kind` at an address, or `skip` arrays of its size after it."""
    strides = [ir.IntType(64)(kind.dtype.bitwidth // 8)]
    for size in reversed(shape):
        strides.insert(0, builder.mul(strides[0], size))
    value = context.make_array(kind)(context, builder)
    at = at if skip is None else builder.add(at, builder.mul(skip, strides[0]))
    populate_array(
        value, builder.inttoptr(at, value.data.type), shape, strides[1:], strides[-1], None
    )
    return value._getvalue()


@intrinsic
def array_at(_: TypingContext, pointer: Type, shape: Type) -> Typed:
    """As `numba.carray`, which needs reference counts."""
    kind = numba.types.Array(pointer.dtype, len(shape), "C")

    def emit(
        context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
    ) -> ir.Value:
        at = builder.ptrtoint(args[0], ir.IntType(64))
        return emit_array(context, builder, kind, at, cgutils.unpack_tuple(builder, args[1]))

    return kind(pointer, numba.types.UniTuple(numba.int64, len(shape))), emit


@intrinsic
def floats_at(_: TypingContext, at: Type, count: Type) -> Typed:
    """So many float32 values at an address."""
    kind = numba.types.Array(numba.float32, 1, "C")

    def emit(
        context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
    ) -> ir.Value:
        return emit_array(context, builder, kind, args[0], [args[1]])

    return kind(numba.int64, numba.int64), emit


@intrinsic
def call_c(_: TypingContext, function: Type, arguments: Type) -> Typed | None:
    """Calls a C function, given by name or by address, with a tuple of integers or addresses."""
    is_name = isinstance(function, numba.types.StringLiteral)
    if not (is_name or function == numba.int64):
        return None  # Numba then tries again, with the name as a literal.

    def emit(_context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        if is_name:
            target = cgutils.get_or_insert_function(builder.module, kind, function.literal_value)
        else:
            target = builder.inttoptr(args[0], kind.as_pointer())
        builder.call(target, values)

    return numba.void(function, arguments), emit
