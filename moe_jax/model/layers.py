"""The dense building blocks."""

import math

import jax
import jax.numpy as jnp
from flax import nnx


def random_param(rngs: nnx.Rngs, *shape: int, std: float | None = None) -> nnx.Param:
    """Uniform float32 weights. By default they keep the variance of inputs along axis -2."""
    limit = math.sqrt(3) * (std or shape[-2] ** -0.5)
    return nnx.Param(jax.random.uniform(rngs.params(), shape, jnp.float32, -limit, limit))


def linear(x: jax.Array, weight: nnx.Param) -> jax.Array:
    return jnp.dot(x, weight[...].astype(x.dtype))


class RMSNorm(nnx.Module):
    """x / √(mean(x²) + ε) · scale, computed in float32."""

    def __init__(self, width: int, eps: float) -> None:
        self.eps = eps
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.eps)
        return (normed * jnp.broadcast_to(self.scale[...], x.shape)).astype(x.dtype)


class SwiGLU(nnx.Module):
    """A dense feed-forward block: (silu(x·gate) ⊙ x·up)·down."""

    def __init__(self, d_model: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.gate = random_param(rngs, d_model, width)
        self.up = random_param(rngs, d_model, width)
        self.down = random_param(rngs, width, d_model)

    def __call__(self, x: jax.Array) -> jax.Array:
        return linear(jax.nn.silu(linear(x, self.gate)) * linear(x, self.up), self.down)
