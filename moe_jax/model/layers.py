"""The dense building blocks. A weight is [out, in], as in published checkpoints."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.experts.apply import choose_backend
from moe_jax.int8 import converted
from moe_jax.parallel.sharding import current_mesh

_FEW_ROWS = 64  # Up to here a product is bound by memory, which XLA's CPU product reads slowly.


def random_param(rngs: nnx.Rngs, *shape: int, std: float | None = None) -> nnx.Param:
    """Uniform float32 weights. By default they keep the variance of inputs along the last axis."""
    limit = math.sqrt(3) * (std or shape[-1] ** -0.5)
    return nnx.Param(jax.random.uniform(rngs.params(), shape, jnp.float32, -limit, limit))


def _products(x: jax.Array, weights: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(jnp.inner(x, converted(weight, x.dtype)) for weight in weights)


@jax.custom_jvp
def _products_on_host(x: jax.Array, weights: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    from moe_jax.kernels.linear import products  # Numba is slow to import.

    return tuple(
        y.reshape(*x.shape[:-1], -1) for y in products(x.reshape(-1, x.shape[-1]), weights)
    )


_products_on_host.defjvp(lambda primals, tangents: jax.jvp(_products, primals, tangents))


def reads_in_place(x: jax.Array, weight: jax.Array, backend: str) -> bool:
    """Whether the host kernel serves a product. XLA would first widen all of a narrow weight."""
    fits = x.dtype == jnp.float32 and x.size > 0 and weight.itemsize <= 4 and current_mesh() is None
    gains = weight.itemsize < 4 or x.size <= _FEW_ROWS * x.shape[-1]
    return fits and gains and choose_backend(backend, x.dtype) == "cpu"


def linear(x: jax.Array, *weights: nnx.Param, backend: str) -> tuple[jax.Array, ...]:
    """x [..., in] times each of up to three weights, in the dtype of x."""
    arrays = tuple(weight[...] for weight in weights)
    on_host = len({w.dtype for w in arrays}) == 1 and reads_in_place(x, arrays[0], backend)
    return (_products_on_host if on_host else _products)(x, arrays)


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
    """A dense feed-forward block: down·(silu(gate·x) ⊙ up·x)."""

    def __init__(self, d_model: int, width: int, backend: str, *, rngs: nnx.Rngs) -> None:
        self.backend = backend
        self.gate = random_param(rngs, width, d_model)
        self.up = random_param(rngs, width, d_model)
        self.down = random_param(rngs, d_model, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = linear(x, self.gate, self.up, backend=self.backend)
        return linear(jax.nn.silu(gate) * up, self.down, backend=self.backend)[0]
