"""The dense building blocks. A weight is [out, in], as in published checkpoints."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.kernels.backends import uses_cpu_inference_kernels
from moe_jax.kernels.products import einsum
from moe_jax.parameters import Axis, ParamInfo, Role
from moe_jax.quantization import Weight, is_quantized

_FEW_ROWS = 64  # Up to here a product is bound by memory, which XLA's CPU product reads slowly.

Arrays = tuple[jax.Array, ...]
Weights = tuple[Weight, ...]


def random_param(
    rngs: nnx.Rngs,
    shape: tuple[int, ...],
    role: Role,
    axes: tuple[Axis, ...],
    std: float | None = None,
) -> nnx.Param:
    """Uniform float32 weights. By default they keep the variance of inputs along the last axis."""
    limit = math.sqrt(3) * (std or shape[-1] ** -0.5)
    values = jax.random.uniform(rngs.params(), shape, jnp.float32, -limit, limit)
    return nnx.Param(values, info=ParamInfo(role, axes))


def zero_param(shape: tuple[int, ...], role: Role, axes: tuple[Axis, ...]) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape, jnp.float32), info=ParamInfo(role, axes))


def _products(x: jax.Array, weights: Weights) -> Arrays:
    rows = x.reshape(-1, x.shape[-1])
    results = (einsum("ti,oi->to", rows, weight) for weight in weights)
    return tuple(y.astype(x.dtype).reshape(*x.shape[:-1], y.shape[-1]) for y in results)


@jax.custom_jvp
def _products_in_cpu_kernel(x: jax.Array, weights: Weights) -> Arrays:
    from moe_jax.kernels.cpu.linear import products  # Numba is slow to import.

    rows = x.reshape(-1, x.shape[-1])
    return tuple(y.reshape(*x.shape[:-1], -1) for y in products(rows, weights))


_products_in_cpu_kernel.defjvp(lambda primals, tangents: jax.jvp(_products, primals, tangents))


def reads_in_place(x: jax.Array, weight: Weight, backend: str) -> bool:
    """Whether the CPU kernel serves a product. XLA would first widen all of a narrow weight."""
    size = 1 if is_quantized(weight) else weight.itemsize
    fits = x.size > 0 and size <= 4
    gains = size < 4 or x.size <= _FEW_ROWS * x.shape[-1]
    return fits and gains and uses_cpu_inference_kernels(backend, x.dtype)


def linear(x: jax.Array, *weights: nnx.Param, backend: str) -> Arrays:
    """x [..., in] times each of the weights, in the dtype of x."""
    arrays = tuple(weight[...] for weight in weights)
    if len(arrays) <= 3 and all(reads_in_place(x, array, backend) for array in arrays):
        return _products_in_cpu_kernel(x, arrays)
    return _products(x, arrays)


def add_bias(x: jax.Array, bias: nnx.Param | None) -> jax.Array:
    return x if bias is None else x + jnp.broadcast_to(bias[...].astype(x.dtype), x.shape)


class RMSNorm(nnx.Module):
    """x / √(mean(x²) + ε) · scale, computed in float32."""

    def __init__(self, width: int, eps: float) -> None:
        self.eps = eps
        self.scale = nnx.Param(jnp.ones(width, jnp.float32), info=ParamInfo("norm", (None,)))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.eps)
        return (normed * jnp.broadcast_to(self.scale[...], x.shape)).astype(x.dtype)
