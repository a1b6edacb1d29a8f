"""Dense products that read weights of any type in place, for float32 inputs."""

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels.cpu.host import Call, host_call, unpack
from moe_jax.kernels.cpu.runtime import ceil_divide, helper
from moe_jax.kernels.cpu.team import TASK, claim, threads_for
from moe_jax.kernels.cpu.weights import (
    kernel_argument,
    matrix_in,
    multiply,
    multiply_transposed,
    scratch_for,
    slice_rows,
)
from moe_jax.quantization import Weight

_CHUNK_ROWS = 256
_CHUNK_COLUMNS = 256
_PRODUCTS = 3  # The kernel always takes this many, some of them empty, so it is compiled once.


@helper
def _without_padding(x: np.ndarray) -> int:
    """How many rows there are before the zeros that pad a batch to its compiled size."""
    for row in range(len(x), 0, -1):
        for value in x[row - 1]:
            if value != 0:
                return row
    return 0


def _products(call: Call) -> None:
    team, ys, (scratch,), (x, weights, slice_size) = unpack(call)
    step = np.int64(slice_size[0])
    real = _without_padding(x)
    counts = ceil_divide(ys[0].shape[1], step), ceil_divide(ys[1].shape[1], step)
    slices = counts[0] + counts[1] + ceil_divide(ys[2].shape[1], step)
    while claim(team, slices * ceil_divide(len(x), _CHUNK_ROWS)):
        chunk, index = divmod(team[TASK], slices)
        which = 0
        while which < 2 and index >= counts[which]:
            index -= counts[which]
            which += 1
        first = chunk * _CHUNK_ROWS
        y = ys[which][first : first + _CHUNK_ROWS, index * step : (index + 1) * step]
        used = x[first : min(first + _CHUNK_ROWS, real)]
        if len(used):
            multiply(y[: len(used)], used, matrix_in(weights, which, 0), index * step, scratch)
        for row in range(len(used), len(y)):
            for column in range(y.shape[1]):
                y[row, column] = 0


def products(x: jax.Array, weights: tuple[Weight, ...]) -> tuple[jax.Array, ...]:
    """x [T, in] times up to three weights [out, in]."""
    tokens, depth = x.shape
    missing = _PRODUCTS - len(weights)
    widths = [len(weight) for weight in weights] + [0] * missing
    results = tuple(jax.ShapeDtypeStruct((tokens, width), x.dtype) for width in widths)
    threads = threads_for((tokens + 16) * sum(widths) * depth)
    step = slice_rows(sum(widths) * -(-tokens // _CHUNK_ROWS), depth, tokens, threads)
    matrices = kernel_argument(weights + weights[:1] * missing, x.dtype)
    ys = host_call(
        _products, threads, results, (scratch_for(depth),), x, matrices, jnp.int32([step])
    )
    return ys[: len(weights)]


def _transposed_product(call: Call) -> None:
    team, (y,), (scratch,), (x, weights) = unpack(call)
    depth = y.shape[1]
    slices = ceil_divide(depth, _CHUNK_COLUMNS)
    while claim(team, slices * ceil_divide(len(x), _CHUNK_ROWS)):
        chunk, index = divmod(team[TASK], slices)
        rows = slice(chunk * _CHUNK_ROWS, (chunk + 1) * _CHUNK_ROWS)
        first = index * _CHUNK_COLUMNS
        out = y[rows, first : first + _CHUNK_COLUMNS]
        multiply_transposed(out, x[rows], matrix_in(weights, 0, 0), depth, first, False, scratch)


def transposed_product(x: jax.Array, weight: Weight) -> jax.Array:
    """x [T, out] times a weight [out, in], which gives the gradient of a product's input."""
    result = jax.ShapeDtypeStruct((len(x), weight.shape[1]), x.dtype)
    threads = threads_for((len(x) + 16) * weight.size)
    matrices = kernel_argument((weight,), x.dtype, transposed=True)
    return host_call(_transposed_product, threads, (result,), (scratch_for(1),), x, matrices)[0]


def _products_by_head(call: Call) -> None:
    team, (y,), (scratch,), (x, weights) = unpack(call)
    heads, _, rows = y.shape
    while claim(team, heads):
        head = team[TASK]
        multiply(y[head], x[head], matrix_in(weights, 0, 0), head * rows, scratch)


def products_by_head(x: jax.Array, weight: Weight) -> jax.Array:
    """x [H, T, in], each head times its own rows of [H · out, in]. `out` is whole panels."""
    heads, tokens, depth = x.shape
    result = jax.ShapeDtypeStruct((heads, tokens, len(weight) // heads), x.dtype)
    threads = threads_for((tokens + 16) * weight.size)
    matrices = kernel_argument((weight,), x.dtype)
    return host_call(_products_by_head, threads, (result,), (scratch_for(depth),), x, matrices)[0]
