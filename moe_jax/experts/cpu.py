"""The `cpu` backend: one fused kernel for each pass, for the forms that have a `gate_curve`.

Those that are not `is_fully_fused` get their gradients from `xla`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from moe_jax.experts import xla
from moe_jax.experts.forms import OUTPUT, Expert, gate_curve, is_fully_fused
from moe_jax.experts.low_rank import LowRank
from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.kernels.cpu import adapted, simd
from moe_jax.kernels.cpu import experts as kernel
from moe_jax.trees import PyTree


def curve_of(form: Expert) -> jax.Array:
    return jnp.array(gate_curve(form), jnp.float32)


def forward(rows: int, inputs: Inputs, experts: jax.Array, save: bool) -> tuple[jax.Array, PyTree]:
    params, x, gates = inputs
    if save and not is_fully_fused(params.form):
        return xla.forward(rows, inputs, experts, save)
    _, width, d_model = params.shape
    # Tokens stay in bfloat16 if the CPU multiplies it, which it does in pairs.
    has_pairs = simd.HAS_BFLOAT16 and width % 2 == d_model % 2 == 0
    tokens = x if x.dtype == jnp.bfloat16 and has_pairs else x.astype(jnp.float32)
    curve = curve_of(params.form)
    y, saved, _ = kernel.forward(rows, tuple(params), curve, tokens, experts, gates, save)
    return y.astype(x.dtype), saved


def backward(rows: int, inputs: Inputs, experts: jax.Array, saved: PyTree, dy: jax.Array) -> Inputs:
    params, x, gates = inputs
    if not is_fully_fused(params.form):
        return xla.backward(rows, inputs, experts, saved, dy)
    dtype = saved.dtype
    weights = tuple(params.astype(dtype))
    d_weights, dx, d_gates = kernel.backward(
        weights, curve_of(params.form), x.astype(dtype), experts, gates, saved, dy.astype(dtype)
    )
    d_params = params.tree_unflatten(params.form, d_weights).astype(params.matrix_dtype)
    return Inputs(d_params, dx.astype(x.dtype), d_gates)


class _Kept(NamedTuple):
    """By the adapted forward pass, for the backward pass."""

    base: ExpertParams
    adapters: dict[str, LowRank]
    x: jax.Array
    experts: jax.Array
    gates: jax.Array
    products: jax.Array


def _as_layer(base: ExpertParams, adapters: dict[str, LowRank]) -> adapted.Layer:
    return adapted.Layer(
        weights=tuple(base),
        factors=tuple((adapters[name].a, adapters[name].b) for name in base.form.matrices),
        scale=jnp.float32([adapters[OUTPUT].scale]),
        curve=curve_of(base.form),
    )


@jax.custom_vjp
def apply_adapted(
    base: ExpertParams,
    adapters: dict[str, LowRank],
    x: jax.Array,
    experts: jax.Array,
    gates: jax.Array,
) -> jax.Array:
    """For frozen experts of any format, and float32 tokens."""
    return adapted.forward(_as_layer(base, adapters), x, experts, gates)[0]


def _adapted_forward(
    base: ExpertParams,
    adapters: dict[str, LowRank],
    x: jax.Array,
    experts: jax.Array,
    gates: jax.Array,
) -> tuple[jax.Array, _Kept]:
    y, products = adapted.forward(_as_layer(base, adapters), x, experts, gates)
    return y, _Kept(base, adapters, x, experts, gates, products)


def _adapted_backward(
    kept: _Kept, dy: jax.Array
) -> tuple[None, dict[str, LowRank], jax.Array, None, jax.Array]:
    base, adapters, x, experts, gates, products = kept
    layer = _as_layer(base, adapters)
    d_factors, dx, d_gates = adapted.backward(layer, x, experts, gates, products, dy)
    d_adapters = {
        name: LowRank(d_a, d_b, adapters[name].scale)
        for name, (d_a, d_b) in zip(base.form.matrices, d_factors, strict=True)
    }
    return None, d_adapters, dx, None, d_gates


apply_adapted.defvjp(_adapted_forward, _adapted_backward)
