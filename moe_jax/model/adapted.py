"""A frozen weight with a LoRA adapter, which takes that weight's place in a module."""

import dataclasses
from types import EllipsisType

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.experts.low_rank import LowRank


class Adapted(nnx.Module):
    """Stands for base + scale · b · a. One factor starts at zero, so at first nothing changes.

    `linear` and the experts never form that sum. Anything else reads it as `weight[...]`.
    """

    def __init__(self, base: nnx.Param, rank: int, scale: float, key: jax.Array) -> None:
        *stack, rows, columns = base.shape
        *stack_axes, row_axis, column_axis = base.info.axes

        def factor(values: jax.Array, *axes: str | None) -> nnx.Param:
            info = dataclasses.replace(base.info, axes=(*stack_axes, *axes), is_frozen=False)
            return nnx.Param(values, info=info)

        # The factor that meets the input is random, as in PEFT, so that learning rates carry over.
        a = jnp.zeros((*stack, rank, columns), jnp.float32)
        b = jnp.zeros((*stack, rows, rank), jnp.float32)
        if base.info.role == "router":  # Its matrices are [in, out].
            b = jax.random.uniform(key, b.shape, b.dtype, -1, 1) * rows**-0.5
        else:
            a = jax.random.uniform(key, a.shape, a.dtype, -1, 1) * columns**-0.5
        self.base = base
        self.a = factor(a, None, column_axis)
        self.b = factor(b, row_axis, None)
        self.scale = scale

    @property
    def low_rank(self) -> LowRank:
        return LowRank(self.a[...], self.b[...], self.scale)

    def __getitem__(self, _index: EllipsisType) -> jax.Array:
        return self.low_rank.added_to(self.base[...], jnp.float32)


def without_adapter(weight: nnx.Param | Adapted) -> nnx.Param:
    return weight.base if isinstance(weight, Adapted) else weight
