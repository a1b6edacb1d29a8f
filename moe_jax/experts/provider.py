"""Where a layer's experts come from: arrays, or memory that something else is filling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moe_jax.experts.apply import apply_experts, choose_backend, for_inputs
from moe_jax.experts.params import ExpertParams

LOADING, READY, FAILED = 0, 1, 2


class InPlace(NamedTuple):
    """E experts anywhere in this process's memory, for float32 tokens and the `cpu` kernel only.

    The kernel waits while an expert's state is LOADING. If it is FAILED, its tokens get NaN.
    """

    like: jax.Array  # [0, F, D], of the weights' dtype
    addresses: Any  # [E, 8] uint32: the 64-bit addresses of gate, up, down and an int64 state

    def apply(self, x: jax.Array, experts: jax.Array, gates: jax.Array) -> jax.Array:
        from moe_jax.kernels import swiglu  # Numba is slow to import.

        return swiglu.forward(experts.size, tuple(self), x, experts, gates, save=False)[0]


Provider = ExpertParams | InPlace


def apply_guarded(
    provider: Provider, x: jax.Array, experts: jax.Array, gates: jax.Array, backend: str
) -> tuple[jax.Array, jax.Array]:
    """As `apply_experts`, but an output whose norm is not finite is left out of its token's sum.

    Also returns those norms [T, K], before the gates. It has no gradient.
    """
    if isinstance(provider, InPlace) or choose_backend(backend, x.dtype) == "cpu":
        from moe_jax.kernels import swiglu  # Numba is slow to import.

        y, _, norms = swiglu.forward(
            experts.size, tuple(provider), x.astype(jnp.float32), experts, gates, False, guard=True
        )
        return y.astype(x.dtype), norms
    rows, slots = jnp.repeat(x, experts.shape[1], 0), experts.reshape(-1, 1)
    each = apply_experts(for_inputs(provider, x.dtype), rows, slots, jnp.ones(slots.shape), backend)
    each = each.reshape(*experts.shape, -1).astype(jnp.float32)
    norms = jnp.linalg.norm(each, axis=-1)
    kept = jnp.where(jnp.isfinite(norms)[..., None], each * gates[..., None], 0)
    return kept.sum(1).astype(x.dtype), norms
