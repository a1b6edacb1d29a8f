"""The `cpu` backend: the Numba kernels of `moe_jax.kernels.swiglu`."""

import jax
import jax.numpy as jnp

from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.kernels import simd, swiglu


def forward(
    rows: int, inputs: Inputs, experts: jax.Array, save: bool
) -> tuple[jax.Array, jax.Array]:
    (gate, up, down), x, gates = inputs
    # Tokens stay in bfloat16 if the CPU multiplies it, which it does in pairs.
    paired = simd.HAS_BFLOAT16 and not (gate.shape[1] % 2 or gate.shape[2] % 2)
    tokens = x if x.dtype == jnp.bfloat16 and paired else x.astype(jnp.float32)
    y, saved, _ = swiglu.forward(rows, (gate, up, down), tokens, experts, gates, save)
    return y.astype(x.dtype), saved


def backward(
    rows: int, inputs: Inputs, experts: jax.Array, saved: jax.Array, dy: jax.Array
) -> Inputs:
    (params, x, gates), dtype = inputs, saved.dtype
    gate, up, down = params.astype(dtype)
    d_weights, dx, d_gates = swiglu.backward(
        (gate, up, down), x.astype(dtype), experts, gates, saved, dy.astype(dtype)
    )
    return Inputs(ExpertParams(*d_weights).astype(params.gate.dtype), dx.astype(x.dtype), d_gates)
