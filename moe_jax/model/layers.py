"""The dense building blocks. A weight is [out, in], as in published checkpoints."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.kernels.dense import Arrays, frozen_product, products, products_by_head
from moe_jax.model.adapted import Adapted, without_adapter
from moe_jax.parameters import Axis, ParamInfo, Role, is_frozen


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


def _product_in_fine_tuning(
    rows: jax.Array, weight: nnx.Param | Adapted, backend: str
) -> jax.Array:
    y = frozen_product(rows, without_adapter(weight)[...], backend)
    return y + weight.low_rank.product(rows) if isinstance(weight, Adapted) else y


def wide_linear(x: jax.Array, *weights: nnx.Param, backend: str) -> Arrays:
    """x [..., in] times each of the weights, in at least float32."""
    rows = x.reshape(-1, x.shape[-1])
    if all(is_frozen(without_adapter(weight)) for weight in weights):
        results = tuple(_product_in_fine_tuning(rows, weight, backend) for weight in weights)
    else:
        results = products(rows, tuple(weight[...] for weight in weights), backend)
    return tuple(y.reshape(*x.shape[:-1], y.shape[-1]) for y in results)


def linear(x: jax.Array, *weights: nnx.Param, backend: str) -> Arrays:
    """As `wide_linear`, in the dtype of x."""
    return tuple(y.astype(x.dtype) for y in wide_linear(x, *weights, backend=backend))


def linear_by_head(x: jax.Array, weight: nnx.Param, backend: str) -> jax.Array:
    """x [T, H, in], each head times its own rows of a weight [H · out, in]. It is for inference."""
    return products_by_head(x.swapaxes(0, 1), weight[...], backend).swapaxes(0, 1).astype(x.dtype)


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
