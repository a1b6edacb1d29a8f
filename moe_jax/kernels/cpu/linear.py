"""Dense products that read weights of any type in place, for float32 inputs."""

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels.cpu.host import Call, host_call, unpack
from moe_jax.kernels.cpu.matmul import matmul, slice_width, workspace
from moe_jax.kernels.cpu.runtime import ceil_divide, helper
from moe_jax.kernels.cpu.team import TASK, claim, threads_for
from moe_jax.quantization.int8 import is_int8

_CHUNK_ROWS = 256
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
    team, ys, (work,), (x, weights) = unpack(call)
    step = slice_width(x.shape[1])
    real = _without_padding(x)
    counts = ceil_divide(len(weights[0]), step), ceil_divide(len(weights[1]), step)
    slices = counts[0] + counts[1] + ceil_divide(len(weights[2]), step)
    while claim(team, slices * ceil_divide(len(x), _CHUNK_ROWS)):
        chunk, index = divmod(team[TASK], slices)
        which = 0
        while which < 2 and index >= counts[which]:
            index -= counts[which]
            which += 1
        first = chunk * _CHUNK_ROWS
        columns = slice(index * step, (index + 1) * step)
        y = ys[which][first : first + _CHUNK_ROWS, columns]
        used = x[first : min(first + _CHUNK_ROWS, real)]
        if len(used):
            matmul(y[: len(used)], used, weights[which][columns].T, False, work)
        for row in range(len(used), len(y)):
            for column in range(y.shape[1]):
                y[row, column] = 0


def products(x: jax.Array, weights: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """x [T, in] times up to three weights [out, in] of one dtype."""
    empty = jnp.zeros((0, weights[0].shape[1]), weights[0].dtype)
    padded = (*weights, *[empty] * (_PRODUCTS - len(weights)))
    results = tuple(jax.ShapeDtypeStruct((len(x), len(weight)), x.dtype) for weight in padded)
    threads = threads_for((len(x) + 16) * sum(weight.size for weight in weights))
    quantised_rows = min(len(x), _CHUNK_ROWS) if is_int8(empty) else 0
    work = workspace(x.dtype, int8_left=(quantised_rows, x.shape[1]))
    ys = host_call(_products, threads, results, (work,), x, padded)
    return ys[: len(weights)]
