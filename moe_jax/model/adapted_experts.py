"""Routed experts whose frozen matrices have LoRA adapters."""

import functools

import jax

from moe_jax.experts import ExpertParams
from moe_jax.experts.forms import is_fully_fused
from moe_jax.experts.low_rank import LowRank
from moe_jax.kernels.backends import uses_cpu_inference_kernels
from moe_jax.parallel import apply_experts_sharded


@functools.partial(jax.checkpoint, static_argnums=0)
def _merged_for_each_pass(
    backend: str,
    base: ExpertParams,
    adapters: dict[str, LowRank],
    x: jax.Array,
    experts: jax.Array,
    gates: jax.Array,
) -> jax.Array:
    """For any form, backend and mesh. Only one layer's merged weights exist at a time."""
    base, adapters, x = jax.lax.optimization_barrier((base, adapters, x))
    merged = {name: own.added_to(base.arrays[name], x.dtype) for name, own in adapters.items()}
    return apply_experts_sharded(base.replace(**merged), x, experts, gates, backend)


def apply_adapted(
    base: ExpertParams,
    adapters: dict[str, LowRank],
    x: jax.Array,
    experts: jax.Array,
    gates: jax.Array,
    backend: str,
) -> jax.Array:
    """As `apply_experts`, with an adapter for each matrix."""
    if is_fully_fused(base.form) and uses_cpu_inference_kernels(backend, x.dtype):
        from moe_jax.experts import cpu  # Numba is slow to import.

        return cpu.apply_adapted(base, adapters, x, experts, gates)
    return _merged_for_each_pass(backend, base, adapters, x, experts, gates)
