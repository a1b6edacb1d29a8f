"""How a kernel multiplies by a matrix of any dtype or format.

Each kind of matrix has its own compiled product, which a kernel finds by number when it runs. So a
kernel is compiled once, whatever its weights are and however they are mixed.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax.typing import DTypeLike

from moe_jax.kernels.cpu import ARRAYS_PER_MATRIX, matmul, quantized
from moe_jax.kernels.cpu.host import Address, find_function, numba_dtype, register_function
from moe_jax.kernels.cpu.runtime import address, call_c, helper
from moe_jax.quantization import Weight, is_quantized
from moe_jax.quantization.layout import PANEL

_SLICE_VALUES = 1 << 18  # For a few tokens. Threads then finish within microseconds of each other.
_FEW_TOKENS = 16
_TASKS_PER_THREAD = 4

type _Addresses = tuple[int, int, int]
type Weights = tuple[
    np.ndarray, tuple[_Addresses, ...]
]  # As a kernel gets them from `kernel_argument`.
type Matrix = tuple[int, int, _Addresses]  # Its product, its first row in a stack, and its arrays.


def _product_number(weight: Weight, x_dtype: DTypeLike, transposed: bool) -> int:
    floats = numba.types.CPointer(numba.float32)
    number = numba.int64
    tokens = numba.types.CPointer(numba_dtype(x_dtype))
    first = (floats, number, tokens, number, *[number] * (7 if transposed else 4), floats)
    product: Callable[..., None]
    if is_quantized(weight):
        signature = numba.void(
            *first, quantized.OfFormat(weight.dtype), *[number] * ARRAYS_PER_MATRIX
        )
        product = quantized.transposed_product if transposed else quantized.product
    else:
        values = numba.types.CPointer(numba_dtype(weight.dtype))
        signature = numba.void(*first, number, values, number, number)
        product = matmul.transposed_product if transposed else matmul.product
    return register_function(product, signature)


def kernel_argument(
    weights: Sequence[Weight], x_dtype: DTypeLike, transposed: bool = False
) -> tuple:
    """The argument by which a kernel gets matrices, or stacks of them. They are for `multiply`, or
    else for `multiply_transposed`."""
    table = []
    addresses = []
    for weight in weights:
        rows = weight.shape[-2]
        padding = -rows % PANEL if is_quantized(weight) else 0
        table.append((_product_number(weight, x_dtype, transposed), rows + padding))
        arrays = jax.tree.leaves(weight)
        unread = arrays[-1:] * (ARRAYS_PER_MATRIX - len(arrays))
        addresses.append(tuple(map(Address, arrays + unread)))
    return np.array(table, np.uint32), tuple(addresses)


def scratch_for(depth: int) -> jax.ShapeDtypeStruct:
    """What one thread needs for either product."""
    size = max(quantized.TRANSPOSED_SCRATCH_BYTES, quantized.scratch_bytes(depth))
    return jax.ShapeDtypeStruct((size // 4,), jnp.float32)


def slice_rows(all_rows: int, depth: int, tokens: int, threads: int) -> int:
    """How many of some matrices' rows make a task. It is a power of two, of whole panels."""
    rows = all_rows // (_TASKS_PER_THREAD * threads) if threads > 1 else 2 * all_rows
    if tokens <= _FEW_TOKENS:
        rows = min(rows, _SLICE_VALUES // depth)
    return 2 ** int(math.log2(max(PANEL, rows)))


@helper
def matrix_in(weights: Weights, which: int, index: int) -> Matrix:
    """That of this index in a stack."""
    table, addresses = weights
    return find_function(table[which, 0]), index * np.int64(table[which, 1]), addresses[which]  # type: ignore[return-value]


@helper
def multiply(
    out: np.ndarray, x: np.ndarray, matrix: Matrix, first: int, scratch: np.ndarray
) -> None:
    """out [T, N] = x [T, in] times the N rows from `first` on, which begins a panel."""
    product, first_in_stack, arrays = matrix
    operands = (address(out), out.strides[0] // 4, address(x), x.strides[0] // x.itemsize)
    sizes = (len(x), out.shape[1], x.shape[1], first_in_stack + first)
    call_c(product, operands + sizes + (address(scratch), 0) + arrays)


@helper
def multiply_transposed(
    out: np.ndarray,
    x: np.ndarray,
    matrix: Matrix,
    depth: int,
    first: int,
    add: bool,
    scratch: np.ndarray,
) -> None:
    """out [T, N] (+)= x [T, rows] times N columns of a matrix [rows, depth], from `first` on. That
    is a multiple of 32."""
    product, first_in_stack, arrays = matrix
    operands = (address(out), out.strides[0] // 4, address(x), x.strides[0] // 4)
    sizes = (len(x), x.shape[1], depth, first_in_stack, first, out.shape[1], np.int64(add))
    call_c(product, operands + sizes + (address(scratch), 0) + arrays)
