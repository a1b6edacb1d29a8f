"""Calls a Numba kernel from a JAX program, on XLA's own buffers, through XLA's C interface.

A Python callback would wait for the GIL at each call, and keep its program out of JAX's
compilation cache. The offsets below are those of jaxlib's `include/xla/ffi/api/c_api.h`, which XLA
keeps for as long as it accepts the version that we declare.
"""

import dataclasses
import functools
import itertools
import mmap
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model

from moe_jax.kernels.cpu import team
from moe_jax.kernels.cpu.numba_types import Context, Signature, Type, Typed, TypingContext, Values
from moe_jax.kernels.cpu.runtime import (
    BFLOAT16,
    CACHE_LINE,
    FLOAT16,
    address,
    call_c,
    compile_to_c,
    emit_array,
    helper,
    intrinsic,
)
from moe_jax.kernels.cpu.team import BOARD_END, board, read, swap
from moe_jax.kernels.target import only_on
from moe_jax.kernels.varying import vary_like
from moe_jax.trees import Array, PyTree

_ELSEWHERE = (
    "the cpu backend runs only on this process's CPU; "
    "use backend='xla' on other devices and to export a program"
)

# In XLA_FFI_CallFrame.
_EXTENSION = 8
_ARGUMENTS = 72
_RESULTS = 112
# In XLA_FFI_Buffer.
_DATA = 24
_DIMENSIONS = 40
# In XLA_FFI_Metadata_Extension.
_EXTENSION_TYPE = 8
_METADATA = 24
_IS_METADATA = 1
# In XLA_FFI_Metadata: major 0, then minor 3.
_VERSION_FIELD = 24
_VERSION = 3 << 32

_MAX_FUNCTIONS = 1024
_REGISTERING = threading.RLock()
_HUGE_PAGE = 2 << 20
_PAGE = mmap.PAGESIZE
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", 0)

_BITS = {"bfloat16": BFLOAT16, "float16": FLOAT16}
_I64 = ir.IntType(64)


class Address(NamedTuple):
    """An argument of which a kernel gets only the address, so that its type does not matter."""

    array: Array


@dataclasses.dataclass(frozen=True)
class Updated:
    """A result that starts as this array, in whose memory the kernel then works."""

    array: jax.Array


class Call(types.Type):
    """A kernel's only argument: a member's record. Its type knows those of the call's arrays."""

    def __init__(self, arrays: types.Type) -> None:
        self.arrays = arrays
        super().__init__(f"Call({arrays})")


register_model(Call)(models.OpaqueModel)


@intrinsic
def unpack(_: TypingContext, call: Type) -> Typed:
    """The team, and the results, this member's scratch and the arguments of `host_call`."""
    record_type = types.Array(types.int64, 1, "C")
    whole = types.Tuple([record_type, *call.arrays])

    def emit(
        context: Context, builder: ir.IRBuilder, _signature: Signature, args: Values
    ) -> ir.Value:
        def word(at: ir.Value, offset: int) -> ir.Value:
            return builder.load(builder.inttoptr(builder.add(at, _I64(offset)), _I64.as_pointer()))

        array = functools.partial(emit_array, context, builder)

        def take(kind: Type, buffers: Iterator[ir.Value], per_member: bool = False) -> ir.Value:
            if kind == types.int64:
                return word(next(buffers), _DATA)
            if not isinstance(kind, types.Array):
                return context.make_tuple(
                    builder, kind, [take(k, buffers, per_member) for k in kind]
                )
            buffer = next(buffers)
            sizes = word(buffer, _DIMENSIONS)
            shape = [word(sizes, 8 * (axis + per_member)) for axis in range(kind.ndim)]
            skip = word(record, 8 * team.MEMBER) if per_member else None
            return array(kind, word(buffer, _DATA), shape, skip)

        def listed(offset: int, first: int) -> Iterator[ir.Value]:
            return (word(word(frame, offset), 8 * i) for i in itertools.count(first))

        record = builder.ptrtoint(args[0], _I64)
        frame = word(record, 8 * team.FRAME)
        results = listed(_RESULTS, 0)
        arguments = listed(_ARGUMENTS, 1)
        parts = [
            array(record_type, record, [_I64(team.RECORD_WORDS)]),
            take(call.arrays[0], results),
            take(call.arrays[1], results, per_member=True),
            take(call.arrays[2], arguments),
        ]
        return context.make_tuple(builder, whole, parts)

    return whole(call), emit


@helper
def prefer_huge_pages(array: np.ndarray) -> None:
    """XLA's large buffers are fresh memory, and faulting it in 4 KiB at a time is slow."""
    if _ADVICE and array.nbytes >= 2 * _HUGE_PAGE:
        skip = -address(array) % _PAGE
        call_c("madvise", (address(array) + skip, array.nbytes - skip, _ADVICE))


@helper
def find_function(number: int) -> int:
    """The address of a function that `register_function` has numbered."""
    entry = board() + BOARD_END
    while read(entry) != number:
        entry += 16
    return read(entry + 8)


def _handle(frame: int) -> int:
    """What XLA calls. The first argument holds a kernel's number and the size of its team."""
    extension = read(frame + _EXTENSION)
    if extension and read(extension + _EXTENSION_TYPE) & 0xFFFFFFFF == _IS_METADATA:
        swap(read(extension + _METADATA) + _VERSION_FIELD, _VERSION)
        return 0
    header = read(read(read(read(frame + _ARGUMENTS)) + _DATA))
    team.run_as_team(find_function(header & 0xFFFFFFFF), frame, header >> 32)
    return 0


def numba_dtype(dtype: DTypeLike) -> types.Type:
    name = jnp.dtype(dtype).name
    return _BITS.get(name) or numba.from_dtype(np.dtype(name))


def _numba_type(tree: PyTree) -> types.Type:
    if isinstance(tree, Address):
        return types.int64
    if isinstance(tree, Updated):
        return _numba_type(tree.array)
    if isinstance(tree, tuple):
        return types.Tuple([_numba_type(item) for item in tree])
    return types.Array(numba_dtype(tree.dtype), len(tree.shape), "C")


@functools.cache
def register_function(function: Callable[..., None], signature: Signature) -> int:
    """Compiles it. Its number is the same in every process, where its address is not."""
    number = zlib.crc32(f"{function.__module__}.{function.__name__}{signature}".encode())
    with _REGISTERING:
        table = team.open_board(2 * _MAX_FUNCTIONS).reshape(-1, 2)
        table[np.count_nonzero(table[:, 1])] = number, compile_to_c(function, signature).address
    return number


@functools.cache
def _register(kernel: Callable[..., None], call: Call) -> tuple[str, int]:
    """A kernel's name and number."""
    number = register_function(kernel, types.void(call))
    name = f"moe_jax_{kernel.__name__}_{number:08x}"
    handler = compile_to_c(_handle, types.int64(types.int64))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler.address), platform="cpu")
    return name, number


def padded(*shape: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
    """Scratch with rows of at least shape[-1], each an odd number of cache lines long.

    Rows a power of two apart would compete for the same few cache sets.
    """
    per_line = CACHE_LINE // jnp.dtype(dtype).itemsize
    return jax.ShapeDtypeStruct((*shape[:-1], (-(-shape[-1] // per_line) | 1) * per_line), dtype)


def host_call(
    kernel: Callable[[Call], None], threads: int, results: tuple, scratch: tuple, *arguments: PyTree
) -> PyTree:
    """Runs `kernel`, which gets its arrays from `unpack`, and returns the results that it fills.

    Args:
        kernel: a function that Numba can compile.
        threads: the most members that its team may have.
        results: the shapes and dtypes of the arrays that the team shares, in nested tuples.
        scratch: likewise, of those that each member has for itself. All start unfilled, but for a
            result that is `Updated`.
        *arguments: arrays or their `Address`es, in nested tuples.
    """
    with _REGISTERING:
        name, number = _register(kernel, Call(_numba_type((results, scratch, arguments))))
    shared, tree = jax.tree.flatten(results)
    updated = {i: leaf.array for i, leaf in enumerate(shared) if isinstance(leaf, Updated)}
    likes = (updated.get(i, leaf) for i, leaf in enumerate(shared))
    shapes = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in likes]
    shapes += [jax.ShapeDtypeStruct((threads, *s.shape), s.dtype) for s in jax.tree.leaves(scratch)]
    header = only_on("cpu", jnp.array([number, threads], np.uint32), _ELSEWHERE, exports=False)
    operands = vary_like(jax.tree.leaves((header, arguments)), arguments)
    aliases = dict(enumerate(updated, len(operands)))
    call = jax.ffi.ffi_call(name, shapes, vmap_method="sequential", input_output_aliases=aliases)
    filled = call(*operands, *updated.values())
    return jax.tree.unflatten(tree, vary_like(filled[: len(shared)], arguments))


def _leave(_call: Call) -> None:
    pass


def untouched(*shapes: jax.ShapeDtypeStruct) -> tuple[jax.Array, ...]:
    """Arrays that take no memory until they are written. XLA would fill them."""
    return host_call(_leave, 1, shapes, (), jnp.int32([0]))
