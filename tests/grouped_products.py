"""The two Hopper products in plain JAX, with the kernels' demands and their hazards."""

import jax.numpy as jnp

from moe_jax.kernels.gpu.hopper import ROW_TILE, WIDTH_TILE


def _membership(sizes, *operands):
    """[E, R] whether each row is in each group."""
    for array in operands:
        assert array.dtype == jnp.bfloat16
        assert not any(size % WIDTH_TILE for size in array.shape[1:])
    assert len(operands[0]) % ROW_TILE == 0
    row, ends = jnp.arange(len(operands[0]))[None], jnp.cumsum(sizes)[:, None]
    return (ends - sizes[:, None] <= row) & (row < ends)


def product(rows, weights, sizes, transpose):
    member = _membership(sizes, rows, weights)[..., None]
    spec = "rk,enk->ern" if transpose else "rk,ekn->ern"
    every = jnp.einsum(spec, rows.astype("f"), weights.astype("f"))
    return jnp.where(member.any(0), every.sum(0, where=member), jnp.nan).astype(rows.dtype)


def outer_product(left, right, sizes):
    masked = _membership(sizes, left, right)[..., None].astype("f") * left[None]
    return jnp.einsum("erm,rn->emn", masked, right.astype("f")).astype(left.dtype)
