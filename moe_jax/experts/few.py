"""The forward pass for a few tokens on an accelerator, as in decode.

Each slot reads its expert's weights where they lie. XLA fuses that lookup with a product that is
written as a sum, so there is no sorting, no loop and no copy of any weight.
"""

import jax
import jax.numpy as jnp

from moe_jax.experts import grouped
from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.quantization.int8 import converted


def suits(inputs: Inputs, experts: jax.Array) -> bool:
    """With more slots than experts, reading an expert once for each of its tokens costs more."""
    return experts.size <= inputs.params.shape[0]


class _Slots:
    """Each row is a group of its own."""

    def __init__(self, params: ExpertParams, experts: jax.Array) -> None:
        self._params = params
        self._experts = experts

    def bias(self, name: str) -> jax.Array:
        return self._params.arrays[name].at[self._experts].get(mode="promise_in_bounds")

    def product(self, rows: jax.Array, matrix: str) -> jax.Array:
        dtype = jnp.promote_types(rows.dtype, jnp.float32)
        weights = self._params.arrays[matrix].at[self._experts].get(mode="promise_in_bounds")
        return jnp.sum(converted(weights, dtype) * rows[:, None].astype(dtype), axis=-1)


def forward(inputs: Inputs, experts: jax.Array) -> jax.Array:
    is_real = (experts >= 0) & (experts < inputs.params.shape[0])
    # All skipped slots read the same expert, which the device's cache then has.
    slots = _Slots(inputs.params, jnp.where(is_real, experts, 0).ravel())
    rows = jnp.repeat(inputs.x, experts.shape[1], axis=0)
    outputs, _ = grouped.forward(inputs.params.form, slots, rows, inputs.gates.reshape(-1, 1))
    kept = jnp.where(is_real[..., None], outputs.reshape(*experts.shape, -1), 0)
    return kept.sum(1).astype(inputs.x.dtype)
