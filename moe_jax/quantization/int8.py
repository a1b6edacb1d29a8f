"""Matrices in 8 bits, for inference: each row is integers from -127 to 127, times one scale.

The row's float32 scale follows its values, as four more bytes. So a matrix [out, in] is still one
array, int8 [out, in + 4], which is read, cached and replaced like any other.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax.trees import Leaf, PyTree

SCALE_BYTES = 4


def is_int8(weight: Leaf) -> bool:
    return weight.dtype == jnp.int8


def held_as(matrices: Leaf, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """The shape of matrices [..., out, in] when they are held in `dtype`."""
    *rest, width = matrices.shape
    if is_int8(matrices):
        width -= SCALE_BYTES
    if jnp.dtype(dtype) == jnp.int8:
        width += SCALE_BYTES
    sharding = getattr(matrices, "sharding", None)
    return jax.ShapeDtypeStruct((*rest, width), dtype, sharding=sharding)


@jax.jit
def _quantised(weight: jax.Array) -> jax.Array:
    wide = weight.astype(jnp.float32)
    # A damaged row must stay damaged, and on CPU a long maximum skips NaN.
    scale = jnp.where(jnp.isnan(wide), jnp.inf, jnp.abs(wide)).max(-1, keepdims=True) / 127
    values = jnp.rint(wide / jnp.where(scale > 0, scale, 1))
    return jnp.concatenate([values.astype(jnp.int8), scale.view(jnp.int8)], -1)


def codes_and_scales(weight: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """[..., out, in] and [..., out]. Floats are their own codes, and have no scales."""
    if not is_int8(weight):
        return weight, None
    return weight[..., :-SCALE_BYTES], weight[..., -SCALE_BYTES:].view(jnp.float32)[..., 0]


def converted(weight: PyTree, dtype: DTypeLike) -> jax.Array:
    """As `weight.astype(dtype)`, where either side may be int8."""
    if weight.dtype == dtype:
        return weight
    if is_int8(weight):
        codes, scales = codes_and_scales(jnp.asarray(weight))
        assert scales is not None
        return (codes.astype(jnp.float32) * scales[..., None]).astype(dtype)
    return _quantised(weight) if jnp.dtype(dtype) == jnp.int8 else weight.astype(dtype)
