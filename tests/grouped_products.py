"""The Hopper products in plain JAX, with the kernels' demands and their hazards."""

import jax.numpy as jnp

from moe_jax.kernels.gpu.hopper import MIN_WIDTH, ROW_TILE, WIDTH_TILE


def _membership(tiles, *operands):
    """[E, R, 1] whether each row is in each group."""
    for array in operands:
        assert array.dtype == jnp.bfloat16
        assert all(size >= MIN_WIDTH and size % WIDTH_TILE == 0 for size in array.shape[1:])
    assert len(operands[0]) == len(tiles.groups) * ROW_TILE
    tile = jnp.arange(len(operands[0]))[None, :, None] // ROW_TILE
    return (tiles.starts[:-1, None, None] <= tile) & (tile < tiles.starts[1:, None, None])


def _product(spec, rows, weights, tiles):
    member = _membership(tiles, rows, weights)
    every = jnp.einsum(spec, rows.astype("f"), weights.astype("f"))
    return jnp.where(member.any(0), every.sum(0, where=member), jnp.nan)


def products(rows, matrices, tiles, finish):
    if len(rows) == ROW_TILE:
        rows = jnp.tile(rows, (len(tiles.groups), 1))
    results = finish(*(_product("rk,enk->ern", rows, matrix, tiles) for matrix in matrices))
    return [result.astype(rows.dtype) for result in results]


def transposed_products(rows, matrices, tiles):
    terms = (_product("rk,ekn->ern", *pair, tiles) for pair in zip(rows, matrices, strict=True))
    return sum(terms).astype(rows[0].dtype)


def outer_product(left, right, tiles):
    member = _membership(tiles, left, right)
    own = (jnp.where(member, array[None].astype("f"), 0) for array in (left, right))
    return jnp.einsum("erm,ern->emn", *own).astype(left.dtype)
