"""JAX's Mosaic GPU grouped products for Hopper: bfloat16 in and out, summed in float32.

Rows are sorted into groups of `sizes` [E]. There must be a multiple of ROW_TILE of them, and every
width must be a multiple of WIDTH_TILE.
"""

import math
from typing import TypedDict

import jax
from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu

from moe_jax.kernels.target import only_on
from moe_jax.kernels.varying import vary_like

ROW_TILE = 128
WIDTH_TILE = 64

_ELSEWHERE = "the mosaic backend needs an NVIDIA Hopper GPU; use backend='xla' on other devices"


class _Blocks(TypedDict):
    block_m: int
    block_n: int
    block_k: int
    max_concurrent_steps: int
    grid_block_n: int


def _blocks(height: int, width: int) -> _Blocks:
    """The largest blocks that divide a result. Four stages of them fit in shared memory."""
    block_m, block_n = (math.gcd(size, 128) for size in (height, width))
    return {
        "block_m": block_m,
        "block_n": block_n,
        "block_k": 64,
        "max_concurrent_steps": 4,
        "grid_block_n": math.gcd(width // block_n, 4),
    }


def product(rows: jax.Array, weights: jax.Array, sizes: jax.Array, transpose: bool) -> jax.Array:
    """Each row [R, K] times its group's weights: [E, K, N], or [E, N, K] if `transpose`.

    Rows past the last group are left unwritten, and may hold anything.
    """
    blocks = _blocks(len(rows), weights.shape[1 if transpose else 2])
    sizes = only_on("cuda", sizes, _ELSEWHERE, exports=True)
    result = ragged_dot_mgpu.ragged_dot(
        rows, weights, group_sizes=sizes, transpose_rhs=transpose, **blocks
    )
    return vary_like(result, rows)


def outer_product(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
    """[E, M, N]: leftᵀ · right over each group's rows of left [R, M] and right [R, N].

    It masks a tile's other rows by multiplying by 0, so rows past the last group must be finite.
    """
    blocks = _blocks(left.shape[1], right.shape[1])
    result = transposed_ragged_dot_mgpu.transposed_ragged_dot(
        left, right, group_sizes=sizes, **blocks
    )
    return vary_like(result, left)
