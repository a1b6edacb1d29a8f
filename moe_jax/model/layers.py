"""The dense building blocks. A weight is [out, in], as in published checkpoints."""

import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.kernels.backends import uses_cpu_inference_kernels, uses_hopper_quantized
from moe_jax.kernels.products import einsum
from moe_jax.parameters import Axis, ParamInfo, Role
from moe_jax.quantization import Quantized, Weight, is_quantized
from moe_jax.quantization.layout import PANEL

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


def _products_in_xla(rows: jax.Array, weights: Weights) -> Arrays:
    return tuple(einsum("ti,oi->to", rows, weight) for weight in weights)


@jax.custom_jvp
def _products_on_cpu(rows: jax.Array, weights: Weights) -> Arrays:
    from moe_jax.kernels.cpu.linear import products  # Numba is slow to import.

    return products(rows, weights)


@jax.custom_jvp
def _products_on_hopper(rows: jax.Array, weights: tuple[Quantized, ...]) -> Arrays:
    from moe_jax.kernels.gpu.quantized import dense_product  # Pallas is slow to import.

    return tuple(dense_product(rows, weight) for weight in weights)


_products_on_cpu.defjvp(functools.partial(jax.jvp, _products_in_xla))
_products_on_hopper.defjvp(functools.partial(jax.jvp, _products_in_xla))


def _gains_on_cpu(rows: jax.Array, weight: Weight, backend: str) -> bool:
    """XLA would first widen all of a narrow weight."""
    size = 1 if is_quantized(weight) else weight.itemsize
    gains = size < 4 or (size == 4 and len(rows) <= _FEW_ROWS)
    return gains and uses_cpu_inference_kernels(backend, rows.dtype)


def _gains_on_hopper(rows: jax.Array, weight: Weight, backend: str) -> bool:
    """For several tokens, XLA would first write out a weight that has scales by group."""
    gains = len(rows) > 1 and is_quantized(weight) and weight.dtype.block is not None
    return gains and uses_hopper_quantized(backend, rows.dtype, weight)


def wide_linear(x: jax.Array, *weights: nnx.Param, backend: str) -> Arrays:
    """x [..., in] times each of the weights, in at least float32."""
    rows = x.reshape(-1, x.shape[-1])
    arrays = tuple(weight[...] for weight in weights)
    if len(rows) and len(arrays) <= 3 and all(_gains_on_cpu(rows, own, backend) for own in arrays):
        results = _products_on_cpu(rows, arrays)
    elif all(_gains_on_hopper(rows, own, backend) for own in arrays):
        results = _products_on_hopper(rows, arrays)
    else:
        results = _products_in_xla(rows, arrays)
    return tuple(y.reshape(*x.shape[:-1], y.shape[-1]) for y in results)


def linear(x: jax.Array, *weights: nnx.Param, backend: str) -> Arrays:
    """As `wide_linear`, in the dtype of x."""
    return tuple(y.astype(x.dtype) for y in wide_linear(x, *weights, backend=backend))


def linear_by_head(x: jax.Array, weight: nnx.Param, backend: str) -> jax.Array:
    """x [T, H, in], each head times its own rows of a weight [H · out, in]. It is for inference."""
    by_head = x.swapaxes(0, 1)
    array = weight[...]
    if len(array) % (PANEL * len(by_head)) == 0 and _gains_on_cpu(by_head[0], array, backend):
        from moe_jax.kernels.cpu.linear import products_by_head  # Numba is slow to import.

        y = products_by_head(by_head, array)
    else:
        y = einsum(
            "hti,hoi->hto", by_head, array.astype(x.dtype).reshape(len(by_head), -1, x.shape[2])
        )
    return y.swapaxes(0, 1).astype(x.dtype)


def scale_param(width: int) -> nnx.Param:
    return nnx.Param(jnp.ones(width, jnp.float32), info=ParamInfo("norm", (None,)))


def scaled(x: jax.Array, scale: nnx.Variable | None) -> jax.Array:
    return x if scale is None else (x * jnp.broadcast_to(scale[...], x.shape)).astype(x.dtype)


def add_bias(x: jax.Array, bias: nnx.Param | None) -> jax.Array:
    return x if bias is None else x + jnp.broadcast_to(bias[...].astype(x.dtype), x.shape)


class RMSNorm(nnx.Module):
    """x / √(mean(x²) + ε) · scale, computed in float32. Without a `width`, it has no scale."""

    def __init__(self, width: int | None, eps: float) -> None:
        self.eps = eps
        self.scale = scale_param(width) if width else None

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.eps)
        return scaled(normed, self.scale).astype(x.dtype)


def normalised(x: jax.Array, norm: RMSNorm | None) -> jax.Array:
    return x if norm is None else norm(x)
