"""The `cpu` backend: one fused kernel for each pass, for the forms that `fused_gate` accepts."""

import jax
import jax.numpy as jnp

from moe_jax.experts.forms import Expert, fused_gate
from moe_jax.experts.params import Inputs
from moe_jax.kernels.cpu import experts as kernel
from moe_jax.kernels.cpu import simd


def gate_curve(form: Expert) -> jax.Array:
    return jnp.array(fused_gate(form), jnp.float32)


def forward(
    rows: int, inputs: Inputs, experts: jax.Array, save: bool
) -> tuple[jax.Array, jax.Array]:
    params, x, gates = inputs
    _, width, d_model = params.shape
    # Tokens stay in bfloat16 if the CPU multiplies it, which it does in pairs.
    has_pairs = simd.HAS_BFLOAT16 and width % 2 == d_model % 2 == 0
    tokens = x if x.dtype == jnp.bfloat16 and has_pairs else x.astype(jnp.float32)
    curve = gate_curve(params.form)
    y, saved, _ = kernel.forward(rows, tuple(params), curve, tokens, experts, gates, save)
    return y.astype(x.dtype), saved


def backward(
    rows: int, inputs: Inputs, experts: jax.Array, saved: jax.Array, dy: jax.Array
) -> Inputs:
    params, x, gates = inputs
    dtype = saved.dtype
    weights = tuple(params.astype(dtype))
    d_weights, dx, d_gates = kernel.backward(
        weights, gate_curve(params.form), x.astype(dtype), experts, gates, saved, dy.astype(dtype)
    )
    d_params = params.tree_unflatten(params.form, d_weights).astype(params.matrix_dtype)
    return Inputs(d_params, dx.astype(x.dtype), d_gates)
