"""Keeps float32 products in float32. By default a GPU or TPU would round their operands."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def precision_for(dtype: DTypeLike) -> str | None:
    """For a product of that dtype. A user's `jax_default_matmul_precision` comes first."""
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return chosen or ("highest" if jnp.dtype(dtype) == jnp.float32 else None)
