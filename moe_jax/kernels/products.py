"""Products in plain JAX with weights [..., out, in] of any dtype, summed in at least float32.

An int8 row's scale is applied to its result. XLA can then widen the codes inside the product,
where it would otherwise write out all of the scaled weights first.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax.quantization.int8 import codes_and_scales


def precision_for(dtype: DTypeLike) -> str | None:
    """Keeps float32 products in float32, whose operands a GPU or TPU would round by default.

    A user's `jax_default_matmul_precision` comes first.
    """
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return chosen or ("highest" if jnp.dtype(dtype) == jnp.float32 else None)


def einsum(spec: str, rows: jax.Array, weights: jax.Array) -> jax.Array:
    """For int8 weights, the result must end in their axis `out`, after the axis of the rows."""
    codes, scales = codes_and_scales(weights)
    y = jnp.einsum(
        spec,
        rows,
        codes.astype(rows.dtype),
        precision=precision_for(rows.dtype),
        preferred_element_type=jnp.promote_types(rows.dtype, jnp.float32),
    )
    return y if scales is None else y * jnp.broadcast_to(scales[..., None, :], y.shape)


def sum_of_products(rows: jax.Array, stack: jax.Array, numbers: jax.Array) -> jax.Array:
    """Each row [N, in] through its own matrix of a stack. XLA fuses a sum with that lookup."""
    codes, scales = codes_and_scales(stack.at[numbers].get(mode="promise_in_bounds"))
    dtype = jnp.promote_types(rows.dtype, jnp.float32)
    y = jnp.sum(codes.astype(dtype) * rows[:, None].astype(dtype), axis=-1)
    return y if scales is None else y * scales
