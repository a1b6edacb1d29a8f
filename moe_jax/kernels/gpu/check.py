"""A quick check on the device that each Hopper kernel agrees with XLA.

The inputs are just large enough that every processor reuses its buffers, where a race would show.
"""

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels.gpu import hopper, paged, quantized
from moe_jax.kernels.gpu.device import processor_count
from moe_jax.quantization import FORMATS, Quantized, held_as

_WIDTH = 384
_HIDDEN = 128
_PAGE_SIZE = 128
_PAGES = 18

type Pairs = dict[str, tuple[jax.Array, jax.Array]]


def _products(rows: jax.Array, weights: jax.Array) -> Pairs:
    """Of three groups, of which the last is empty."""
    per_group = rows.shape[1] // hopper.ROW_TILE
    starts = per_group * jnp.array([0, 1, 2, 2])
    tiles = hopper.RowTiles(starts, jnp.arange(2 * per_group) // per_group)
    flat = rows.reshape(-1, _WIDTH)
    (y,) = hopper.products(flat, list(weights), tiles, lambda first, second: [first + second])
    by_group = y.reshape(2, -1, _HIDDEN)
    transposed = hopper.transposed_products([y, y], list(weights), tiles).reshape(rows.shape)
    outer = jnp.pad(jnp.einsum("ero,eri->eoi", by_group, rows), ((0, 1), (0, 0), (0, 0)))
    summed = weights.sum(0)[:2]
    one_each = hopper.RowTiles(jnp.array([0, 1, 2, 2]), jnp.arange(2))
    tile = flat[: hopper.ROW_TILE]
    (shared,) = hopper.products(tile, [summed], one_each, lambda y: [y])
    return {
        "product of one tile": (
            shared,
            jnp.einsum("ri,eoi->ero", tile, summed).reshape(-1, _HIDDEN),
        ),
        "product": (by_group, jnp.einsum("eri,eoi->ero", rows, summed)),
        "transposed product": (transposed, jnp.einsum("ero,eoi->eri", by_group, summed)),
        "outer product": (hopper.outer_product(y, flat, tiles), outer),
    }


def _attention(keys: jax.Array, values: jax.Array) -> Pairs:
    """Of one token with two query heads, whose last page is not full."""
    length = _PAGES * _PAGE_SIZE - 50
    q = values[:1, :, :2] / 4
    places = (jnp.array([0]), jnp.array([length - 1]), jnp.arange(_PAGES)[None])
    own_keys, own_values = (array.reshape(-1, 64)[:length] for array in (keys, values))
    weights = jax.nn.softmax(jnp.inner(q, own_keys, preferred_element_type=jnp.float32))
    expected = jnp.dot(weights, own_values)
    return {"attention": (paged.attend(q, keys, values, places, length)[0], expected)}


def _quantized_product(rows: jax.Array, weight: Quantized) -> Pairs:
    expected = jnp.inner(rows, weight.astype(rows.dtype), preferred_element_type=jnp.float32)
    return {"quantised product": (quantized.dense_product(rows, weight), expected)}


@jax.jit
def _both_ways(rows: jax.Array, weights: jax.Array, pages: jax.Array, packed: Quantized) -> Pairs:
    pairs = _products(rows, weights) | _attention(pages[0], pages[1])
    return pairs | _quantized_product(rows[0, : hopper.ROW_TILE], packed)


def check_kernels() -> None:
    rng = np.random.default_rng(0)
    shapes = (
        (2, processor_count() * hopper.ROW_TILE, _WIDTH),
        (2, 3, _HIDDEN, _WIDTH),
        (2, _PAGES, 1, _PAGE_SIZE, 64),
    )
    inputs = (rng.standard_normal(shape, np.float32).astype(jnp.bfloat16) for shape in shapes)
    like = held_as(np.empty((_HIDDEN, _WIDTH)), FORMATS["int4"].with_panel(1))
    packed = jax.tree.map(lambda own: rng.integers(-128, 128, own.shape).astype(own.dtype), like)
    for name, pair in _both_ways(*inputs, packed).items():
        found, expected = (np.asarray(array, np.float32) for array in pair)
        if not np.abs(found - expected).max() < 0.03 * np.abs(expected).max():
            raise ArithmeticError(f"a test {name} came out wrong")
