"""Dense products that read 16-bit or float32 weights in place, for float32 inputs."""

from typing import Any

import jax
import jax.numpy as jnp

from moe_jax.kernels.host import host_call, unpack
from moe_jax.kernels.matmul import matmul, slice_width, workspace
from moe_jax.kernels.runtime import ceil_divide
from moe_jax.kernels.team import TASK, claim, threads_for

_CHUNK_ROWS = 256
_PRODUCTS = 3  # The kernel always takes this many, some of them empty, so it is compiled once.


def _products(call: Any) -> None:
    team, ys, (work,), (x, weights) = unpack(call)
    step = slice_width(x.shape[1])
    counts = ceil_divide(len(weights[0]), step), ceil_divide(len(weights[1]), step)
    slices = counts[0] + counts[1] + ceil_divide(len(weights[2]), step)
    while claim(team, slices * ceil_divide(len(x), _CHUNK_ROWS)):
        chunk, index = divmod(team[TASK], slices)
        which = 0
        while which < 2 and index >= counts[which]:
            which, index = which + 1, index - counts[which]
        rows = slice(chunk * _CHUNK_ROWS, (chunk + 1) * _CHUNK_ROWS)
        columns = slice(index * step, (index + 1) * step)
        matmul(ys[which][rows, columns], x[rows], weights[which][columns].T, False, work)


def products(x: jax.Array, weights: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """x [T, in] times up to three weights [out, in] of one dtype."""
    empty = jnp.zeros((0, x.shape[1]), weights[0].dtype)
    padded = (*weights, *[empty] * (_PRODUCTS - len(weights)))
    results = tuple(jax.ShapeDtypeStruct((len(x), len(weight)), x.dtype) for weight in padded)
    threads = threads_for((len(x) + 16) * sum(weight.size for weight in weights))
    ys = host_call(_products, threads, results, (workspace(1, x.dtype),), x, padded)
    return ys[: len(weights)]
