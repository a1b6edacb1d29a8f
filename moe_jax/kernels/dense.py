"""Products of tokens [T, in] and dense weights [out, in], each on the backend that suits it."""

import functools

import jax
import jax.numpy as jnp

from moe_jax.kernels.backends import uses_cpu_inference_kernels, uses_hopper_quantized
from moe_jax.kernels.products import einsum
from moe_jax.quantization import Quantized, Weight, is_quantized
from moe_jax.quantization.layout import PANEL

_FEW_ROWS = 64  # Up to here a product is bound by memory, which XLA's CPU product reads slowly.

Arrays = tuple[jax.Array, ...]
Weights = tuple[Weight, ...]


def _products_in_xla(rows: jax.Array, weights: Weights) -> Arrays:
    return tuple(einsum("ti,oi->to", rows, weight) for weight in weights)


@jax.custom_jvp
def _products_on_cpu(rows: jax.Array, weights: Weights) -> Arrays:
    from moe_jax.kernels.cpu import linear  # Numba is slow to import.

    return linear.products(rows, weights)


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


def products(rows: jax.Array, weights: Weights, backend: str) -> Arrays:
    """The rows times each weight, in at least float32."""
    fits_cpu_kernel = len(rows) and len(weights) <= 3
    if fits_cpu_kernel and all(_gains_on_cpu(rows, own, backend) for own in weights):
        return _products_on_cpu(rows, weights)
    if all(_gains_on_hopper(rows, own, backend) for own in weights):
        return _products_on_hopper(rows, weights)
    return _products_in_xla(rows, weights)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def frozen_product(rows: jax.Array, weight: Weight, backend: str) -> jax.Array:
    """With a weight that gets no gradient. The backward pass too reads it as it is held."""
    return products(rows, (weight,), backend)[0]


def _frozen_forward(rows: jax.Array, weight: Weight, backend: str) -> tuple[jax.Array, tuple]:
    return frozen_product(rows, weight, backend), (weight, jnp.zeros(0, rows.dtype))


def _frozen_backward(backend: str, saved: tuple, dy: jax.Array) -> tuple[jax.Array, None]:
    weight, like = saved
    dy = dy.astype(like.dtype)
    if _gains_on_cpu(dy, weight, backend):
        from moe_jax.kernels.cpu.linear import transposed_product  # Numba is slow to import.

        return transposed_product(dy, weight), None
    # Or XLA would keep every weight as the forward pass has widened it.
    weight, dy = jax.lax.optimization_barrier((weight, dy))
    return einsum("to,oi->ti", dy, weight.astype(dy.dtype)).astype(dy.dtype), None


frozen_product.defvjp(_frozen_forward, _frozen_backward)


def products_by_head(x: jax.Array, weight: Weight, backend: str) -> jax.Array:
    """x [H, T, in], each head times its own rows of a weight [H · out, in]. It is for inference."""
    if len(weight) % (PANEL * len(x)) == 0 and _gains_on_cpu(x[0], weight, backend):
        from moe_jax.kernels.cpu import linear  # Numba is slow to import.

        return linear.products_by_head(x, weight)
    return einsum("hti,hoi->hto", x, weight.astype(x.dtype).reshape(len(x), -1, x.shape[2]))
