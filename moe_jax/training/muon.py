"""Muon (Jordan et al., 2024): each matrix moves by its momentum, with all singular values near 1.

The update is scaled to the size of Adam's, so that one learning rate and one weight decay serve
both (Liu et al., arXiv:2502.16982).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from moe_jax.kernels.backends import uses_cpu_inference_kernels

_ADAM_RMS = 0.2
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# XLA shares a larger matrix between threads, which the kernel cannot.
_LONGEST_SIDE_IN_KERNEL = 512


def _orthogonalised(matrices: jax.Array, steps: int, backend: str) -> jax.Array:
    """Each expert of a stack is a matrix of its own.

    Dividing by the Schatten 4-norm, which is a tighter bound than Frobenius's, saves about a step.
    """
    is_small = min(matrices.shape[-2:]) <= _LONGEST_SIDE_IN_KERNEL
    if is_small and uses_cpu_inference_kernels(backend, matrices.dtype):
        from moe_jax.kernels.cpu.newton_schulz import orthogonalise  # Numba is slow to import.

        return orthogonalise(matrices, np.array([_COEFFICIENTS] * steps, np.float32))
    rule = optax.contrib.scale_by_muon(
        _COEFFICIENTS,
        steps,
        beta=0,
        preconditioning="schatten",
        weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(-1, -2),
    )
    # Optax would take a small gradient for none.
    squares = jnp.sum(matrices**2, axis=(-2, -1), keepdims=True)
    return rule.update(matrices * jax.lax.rsqrt(squares + 1e-30), rule.init(matrices))[0]


def scale_by_muon(momentum: float, steps: int, backend: str) -> optax.GradientTransformation:
    """For matrices and stacks of them, with so many Newton-Schulz `steps`."""

    def direction(update: jax.Array, _: object) -> jax.Array:
        size = _ADAM_RMS * math.sqrt(max(update.shape[-2:]))
        return size * _orthogonalised(update, steps, backend)

    return optax.chain(
        optax.trace(momentum, nesterov=True), optax.stateless_with_tree_map(direction)
    )
