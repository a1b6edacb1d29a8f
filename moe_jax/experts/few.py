"""The forward pass in plain JAX for a few tokens on a GPU, as in decode.

Weights are read where they lie, so there is no sorting, no loop and no copy of any weight.
"""

import jax
import jax.numpy as jnp

from moe_jax.experts import grouped
from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.kernels.products import einsum, sum_of_products
from moe_jax.quantization import is_quantized

_MAX_TOKENS = 64  # Up to here, reading an expert takes longer than multiplying all tokens by it.
_MAX_READS = 4  # For each expert that can be needed.


def suits(params: ExpertParams, experts: jax.Array, distinct: int) -> bool:
    """`distinct` is the most experts that the slots can name between them."""
    reads = min(experts.size, params.shape[0])
    return len(experts) <= _MAX_TOKENS and reads <= _MAX_READS * distinct


class _Slots:
    """Rows [slots, width], each of which looks up its own expert."""

    def __init__(self, params: ExpertParams, experts: jax.Array) -> None:
        self._params = params
        self._experts = experts

    def bias(self, name: str) -> jax.Array:
        return self._params.arrays[name].at[self._experts].get(mode="promise_in_bounds")

    def product(self, rows: jax.Array, matrix: str) -> jax.Array:
        return sum_of_products(rows, self._params.arrays[matrix], self._experts)


class _AllExperts:
    """Rows [E, T, width]: every expert meets every token."""

    def __init__(self, params: ExpertParams) -> None:
        self._params = params

    def bias(self, name: str) -> jax.Array:
        return self._params.arrays[name][:, None]

    def product(self, rows: jax.Array, matrix: str) -> jax.Array:
        return einsum("eti,eoi->eto", rows, self._params.arrays[matrix])


def slot_outputs(params: ExpertParams, x: jax.Array, experts: jax.Array) -> jax.Array:
    """[T, K, D] before the gates, with zeros in the skipped slots."""
    count = params.shape[0]
    is_real = (experts >= 0) & (experts < count)
    # Skipped slots all read one expert, which the device's cache then has.
    chosen = jnp.where(is_real, experts, 0)
    # A product with all tokens would first write out weights that have scales by group as floats.
    has_groups = any(is_quantized(matrix) and matrix.dtype.block for matrix in params.matrices)
    if experts.size <= count * (_MAX_READS if has_groups else 1):
        rows = jnp.repeat(x, experts.shape[1], axis=0)
        outputs, _ = grouped.forward(params.form, _Slots(params, chosen.ravel()), rows, 1)
        outputs = outputs.reshape(*experts.shape, -1)
    else:
        rows = jnp.broadcast_to(x, (count, *x.shape))
        outputs, _ = grouped.forward(params.form, _AllExperts(params), rows, 1)
        outputs = outputs[chosen, jnp.arange(len(x))[:, None]]
    return jnp.where(is_real[..., None], outputs, 0)


def forward(inputs: Inputs, experts: jax.Array) -> jax.Array:
    is_real = (experts >= 0) & (experts < inputs.params.shape[0])
    gates = jnp.where(is_real, inputs.gates, 0)[..., None]
    return (gates * slot_outputs(inputs.params, inputs.x, experts)).sum(1).astype(inputs.x.dtype)
