"""The `cpu` backend: the Numba kernels of `moe_jax.kernels.swiglu`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.kernels import simd, swiglu
from moe_jax.kernels.host import host_call


def _kernel_dtype(params: ExpertParams) -> Any:
    """bfloat16 if the CPU multiplies it, which it does in pairs; otherwise float32."""
    _, d_model, width = params.gate.shape
    native = simd.HAS_BFLOAT16 and d_model % 2 == 0 and width % 2 == 0
    return jnp.bfloat16 if params.gate.dtype == jnp.bfloat16 and native else jnp.float32


def forward(
    rows: int, inputs: Inputs, experts: jax.Array, save: bool
) -> tuple[jax.Array, jax.Array]:
    params, x, gates = inputs
    dtype = _kernel_dtype(params)
    results = (
        ShapeDtypeStruct(x.shape, dtype),
        ShapeDtypeStruct((rows if save else 0, 2, params.gate.shape[2]), dtype),
        ShapeDtypeStruct((rows, x.shape[1]), jnp.float32),
    )
    weights = tuple(params.astype(dtype))
    y, saved, _ = host_call(swiglu.forward, results, weights, x.astype(dtype), experts, gates)
    return y.astype(x.dtype), saved


def backward(
    rows: int, inputs: Inputs, experts: jax.Array, saved: jax.Array, dy: jax.Array
) -> Inputs:
    params, x, gates = inputs
    dtype = saved.dtype
    results = (
        tuple(ShapeDtypeStruct(w.shape, dtype) for w in params),
        ShapeDtypeStruct(x.shape, dtype),
        ShapeDtypeStruct(gates.shape, jnp.float32),
        ShapeDtypeStruct((rows, x.shape[1]), jnp.float32),
    )
    args = tuple(params.astype(dtype)), x.astype(dtype), experts, gates, saved, dy.astype(dtype)
    d_weights, dx, d_gates, _ = host_call(swiglu.backward, results, *args)
    return Inputs(ExpertParams(*d_weights).astype(x.dtype), dx.astype(x.dtype), d_gates)
