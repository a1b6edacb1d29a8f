"""Products in plain JAX with weights [..., out, in] of any dtype, summed in at least float32.

Each is written so that XLA dequantises inside the product where it can, instead of writing out all
of the weights as floats first.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax.quantization import Weight, is_quantized


def precision_for(dtype: DTypeLike) -> str | None:
    """Keeps float32 products in float32, whose operands a GPU or TPU would round by default.

    A user's `jax_default_matmul_precision` comes first.
    """
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return chosen or ("highest" if jnp.dtype(dtype) == jnp.float32 else None)


def _values_and_scales(weights: Weight) -> tuple[jax.Array, jax.Array | None]:
    """[..., out, in], and any scales [..., out] of whole rows that are left for the result."""
    if not is_quantized(weights):
        return jnp.asarray(weights), None
    if weights.dtype.block:
        return weights.astype(jnp.float32), None
    return weights.levels()[..., : weights.shape[-1]], weights.factors()[..., 0, 0]


def einsum(spec: str, rows: jax.Array, weights: Weight) -> jax.Array:
    """With quantised weights, it must be of the form ...ti,...oi->...to."""
    values, scales = _values_and_scales(weights)
    y = jnp.einsum(
        spec,
        rows,
        values.astype(rows.dtype),
        precision=precision_for(rows.dtype),
        preferred_element_type=jnp.promote_types(rows.dtype, jnp.float32),
    )
    return y if scales is None else y * jnp.broadcast_to(scales[..., None, :], y.shape)


def sum_of_products(rows: jax.Array, stack: Weight, numbers: jax.Array) -> jax.Array:
    """Each row [N, in] through its own matrix of a stack. XLA fuses a sum with that lookup."""
    own = jax.tree.map(lambda array: array.at[numbers].get(mode="promise_in_bounds"), stack)
    values, scales = _values_and_scales(own)
    dtype = jnp.promote_types(rows.dtype, jnp.float32)
    y = jnp.sum(values.astype(dtype) * rows[:, None].astype(dtype), axis=-1)
    return y if scales is None else y * scales
