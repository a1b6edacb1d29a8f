"""Where a layer's experts come from: arrays, or memory that something else is filling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moe_jax.experts import xla
from moe_jax.experts.apply import apply_experts, choose_backend, for_inputs
from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.int8 import is_int8


class InPlace(NamedTuple):
    """E experts anywhere in this process's memory, for float32 tokens and the `cpu` kernel only.

    The kernel waits while an expert's state is LOADING. If it is FAILED, its tokens get NaN.
    """

    like: jax.Array  # The gate matrices of no experts, for their shape and dtype.
    addresses: Any  # [E, 8] uint32: the 64-bit addresses of gate, up, down and an int64 state


Provider = ExpertParams | InPlace


def _on_host(
    provider: Provider, x: jax.Array, experts: jax.Array, gates: jax.Array, guard: bool
) -> tuple[jax.Array, jax.Array]:
    from moe_jax.kernels import swiglu  # Numba is slow to import.

    wide = x.astype(jnp.float32)
    y, _, norms = swiglu.forward(experts.size, tuple(provider), wide, experts, gates, False, guard)
    return y.astype(x.dtype), norms


def _is_on_host(provider: Provider, backend: str, dtype: Any) -> bool:
    return isinstance(provider, InPlace) or choose_backend(backend, dtype) == "cpu"


def apply_provided(
    provider: Provider, x: jax.Array, experts: jax.Array, gates: jax.Array, backend: str = "auto"
) -> jax.Array:
    """As `apply_experts`, for any provider, in the dtype of x. It has no gradient."""
    if _is_on_host(provider, backend, x.dtype):
        return _on_host(provider, x, experts, gates, guard=False)[0]
    assert isinstance(provider, ExpertParams)
    if is_int8(provider.gate):
        return xla.forward(experts.size, Inputs(provider, x, gates), experts, save=False)[0]
    return apply_experts(for_inputs(provider, x.dtype), x, experts, gates, backend)


def apply_guarded(
    provider: Provider, x: jax.Array, experts: jax.Array, gates: jax.Array, backend: str
) -> tuple[jax.Array, jax.Array]:
    """As `apply_provided`, but an output whose norm is not finite is left out of its token's sum.

    Also returns those norms [T, K], before the gates.
    """
    if _is_on_host(provider, backend, x.dtype):
        return _on_host(provider, x, experts, gates, guard=True)
    rows, slots = jnp.repeat(x, experts.shape[1], 0), experts.reshape(-1, 1)
    each = apply_provided(provider, rows, slots, jnp.ones(slots.shape), backend)
    each = each.reshape(*experts.shape, -1).astype(jnp.float32)
    norms = jnp.linalg.norm(each, axis=-1)
    kept = jnp.where(jnp.isfinite(norms)[..., None], each * gates[..., None], 0)
    return kept.sum(1).astype(x.dtype), norms
