"""What LoRA adds to a frozen matrix (Hu et al., arXiv:2106.09685)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax.kernels.products import einsum
from moe_jax.quantization import Weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """The matrix scale · b · a, or a stack of them."""

    a: jax.Array  # [..., rank, in]
    b: jax.Array  # [..., out, rank]
    scale: float = dataclasses.field(metadata={"static": True})

    def product(self, rows: jax.Array) -> jax.Array:
        """[T, in] -> [T, out], in at least float32."""
        narrow = self.scale * einsum("ti,ri->tr", rows, self.a)
        return einsum("tr,or->to", narrow.astype(rows.dtype), self.b)

    def added_to(self, weight: Weight, dtype: DTypeLike) -> jax.Array:
        """The sum is taken in float32, and rounded once."""
        change = einsum("...or,...ri->...oi", self.scale * self.b, self.a)
        return (weight.astype(jnp.float32) + change).astype(dtype)
