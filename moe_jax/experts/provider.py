"""Where a layer's experts come from in inference: arrays, or memory that a cache is filling."""

import dataclasses

import jax
import jax.numpy as jnp

from moe_jax.experts import xla
from moe_jax.experts.apply import apply_experts, expert_backend, for_inputs
from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.quantization.int8 import is_int8
from moe_jax.trees import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InPlace:
    """E experts anywhere in this process's memory, for float32 tokens and the `cpu` kernel only.

    The kernel waits while an expert's state is LOADING. If it is FAILED, its tokens get NaN.
    """

    like: ExpertParams  # Of no experts, for their form, shapes and dtype.
    addresses: Array  # [E, 8] uint32: the 64-bit addresses of gate, up, down and an int64 state


Provider = ExpertParams | InPlace


def _in_cpu_kernel(
    provider: Provider, x: jax.Array, experts: jax.Array, gates: jax.Array, guard: bool
) -> tuple[jax.Array, jax.Array]:
    from moe_jax.experts.cpu import gate_curve, kernel  # Numba is slow to import.

    weights: tuple[Array, ...]
    if isinstance(provider, InPlace):
        form = provider.like.form
        weights = (provider.like.matrices[0], provider.addresses)
    else:
        form = provider.form
        weights = tuple(provider)
    tokens = x.astype(jnp.float32)
    y, _, norms = kernel.forward(
        experts.size, weights, gate_curve(form), tokens, experts, gates, save=False, guard=guard
    )
    return y.astype(x.dtype), norms


def _uses_cpu_kernel(provider: Provider, backend: str, x: jax.Array) -> bool:
    return isinstance(provider, InPlace) or expert_backend(backend, provider.form, x.dtype) == "cpu"


def is_for_inference(provider: Provider) -> bool:
    """Whether only `apply_provided` can run it."""
    return isinstance(provider, InPlace) or is_int8(provider.matrices[0])


def apply_provided(
    provider: Provider, x: jax.Array, experts: jax.Array, gates: jax.Array, backend: str
) -> jax.Array:
    """As `apply_experts`, for any provider, in the dtype of x. It has no gradient."""
    if _uses_cpu_kernel(provider, backend, x):
        return _in_cpu_kernel(provider, x, experts, gates, guard=False)[0]
    assert isinstance(provider, ExpertParams)
    if is_for_inference(provider):
        return xla.forward(experts.size, Inputs(provider, x, gates), experts, save=False)[0]
    return apply_experts(for_inputs(provider, x.dtype), x, experts, gates, backend)


def apply_guarded(
    provider: Provider, x: jax.Array, experts: jax.Array, gates: jax.Array, backend: str
) -> tuple[jax.Array, jax.Array]:
    """As `apply_provided`, but an output whose norm is not finite is left out of its token's sum.

    Also returns those norms [T, K], before the gates.
    """
    if _uses_cpu_kernel(provider, backend, x):
        return _in_cpu_kernel(provider, x, experts, gates, guard=True)
    rows = jnp.repeat(x, experts.shape[1], 0)
    slots = experts.reshape(-1, 1)
    each = apply_provided(provider, rows, slots, jnp.ones(slots.shape), backend)
    each = each.reshape(*experts.shape, -1).astype(jnp.float32)
    norms = jnp.linalg.norm(each, axis=-1)
    kept = jnp.where(jnp.isfinite(norms)[..., None], each * gates[..., None], 0)
    return kept.sum(1).astype(x.dtype), norms
