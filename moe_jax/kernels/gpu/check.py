"""A quick check on the device that each Hopper kernel agrees with XLA."""

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels.gpu import hopper, paged

_WIDTH = 640  # Deep enough for the ring of buffers to wrap around.
_PAGE_SIZE = 128
_LENGTH = 200

Pairs = dict[str, tuple[jax.Array, jax.Array]]


def _products(rows: jax.Array, weights: jax.Array) -> Pairs:
    """Of two groups, with one tile each."""
    tiles = hopper.RowTiles(jnp.arange(3), jnp.arange(2))
    flat = rows.reshape(-1, _WIDTH)
    (y,) = hopper.products(flat, [weights], tiles, lambda y: [y])
    by_group = y.reshape(2, hopper.ROW_TILE, -1)
    transposed = hopper.transposed_products([y], [weights], tiles).reshape(rows.shape)
    outer = hopper.outer_product(y, flat, tiles)
    return {
        "product": (by_group, jnp.einsum("eri,eoi->ero", rows, weights)),
        "transposed product": (transposed, jnp.einsum("ero,eoi->eri", by_group, weights)),
        "outer product": (outer, jnp.einsum("ero,eri->eoi", by_group, rows)),
    }


def _attention(keys: jax.Array, values: jax.Array) -> Pairs:
    """Of one token with two query heads, after a page and a part of another."""
    q = values[:1, :, :2] / 8
    places = (jnp.array([0]), jnp.array([_LENGTH - 1]), jnp.array([[0, 1]]))
    own_keys, own_values = (array.reshape(-1, 64)[:_LENGTH] for array in (keys, values))
    weights = jax.nn.softmax(jnp.inner(q, own_keys, preferred_element_type=jnp.float32))
    expected = jnp.dot(weights, own_values)
    return {"attention": (paged.attend(q, keys, values, places, _LENGTH), expected)}


@jax.jit
def _both_ways(rows: jax.Array, weights: jax.Array, pages: jax.Array) -> Pairs:
    return _products(rows, weights) | _attention(pages[0], pages[1])


def check_kernels() -> None:
    rng = np.random.default_rng(0)
    shapes = (2, hopper.ROW_TILE, _WIDTH), (2, 256, _WIDTH), (2, 2, 1, _PAGE_SIZE, 64)
    inputs = (rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes)
    for name, pair in _both_ways(*inputs).items():
        found, expected = (np.asarray(array, np.float32) for array in pair)
        if not np.abs(found - expected).max() < 0.03 * np.abs(expected).max():
            raise ArithmeticError(f"a test {name} came out wrong")
