"""The discrete part of routing: which experts a token gets. Nothing here has a gradient."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from moe_jax.kernels.backends import target_platform

# A policy for `jax.checkpoint`. Recomputed logits may round differently and flip a near-tie,
# which would send the gradient to an expert that the forward pass never used.
KEEP_ROUTING = jax.checkpoint_policies.save_only_these_names("moe_experts")

_MAX_PAIRS = 1 << 23


def one_hot(experts: jax.Array, num_experts: int) -> jax.Array:
    """[..., K] indices as [..., K, E] booleans. -1 gives a row of False."""
    return experts[..., None] == jax.lax.broadcast(jnp.arange(num_experts), (1,) * experts.ndim)


def is_chosen(experts: jax.Array, num_experts: int) -> jax.Array:
    """[..., K] indices as [..., E] booleans. Slot by slot, so that no [..., K, E] array is made."""
    slots = (one_hot(slot, num_experts) for slot in jnp.unstack(experts, axis=-1))
    return functools.reduce(jnp.logical_or, slots)


def spread(values: jax.Array, experts: jax.Array, num_experts: int) -> jax.Array:
    """The values [..., K] of slots at their experts' places in [..., E], with 0 elsewhere."""
    return jnp.where(one_hot(experts, num_experts), values[..., None], 0).sum(-2)


def _top_k_by_rank(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Compares every pair. That is more work than k passes, but it takes a GPU only two kernels."""
    pairs = (*values.shape, values.shape[-1])
    own, other = (jax.lax.broadcasted_iota(jnp.int32, pairs, len(pairs) - axis) for axis in (2, 1))
    is_better = values[..., None, :] > values[..., None]
    wins_tie = (values[..., None, :] == values[..., None]) & (other < own)
    has_rank = one_hot(jnp.sum(is_better | wins_tie, axis=-1), k)
    best = jnp.where(has_rank, values[..., None], 0).sum(-2)
    return best, jnp.where(has_rank, own[..., :1], 0).sum(-2, dtype=jnp.int32)


def _top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`, for which XLA would gather all shards' tokens onto every device.

    NaN comes first, so that it shows in the output; on CPU a large maximum would skip it.
    """
    values = jnp.where(jnp.isnan(values), jnp.inf, values)
    count = values.shape[-1]
    if target_platform() == "gpu" and values.size * count <= _MAX_PAIRS:
        return _top_k_by_rank(values, k)
    places = jax.lax.broadcasted_iota(jnp.float32, values.shape, values.ndim - 1)
    best = []
    indices = []
    for _ in range(k):  # Two plain reductions are faster than one `argmax`.
        best.append(values.max(-1, keepdims=True))
        indices.append(jnp.where(values == best[-1], places, count).min(-1, keepdims=True))
        values = jnp.where(places == indices[-1], -jnp.inf, values)
    return jnp.concatenate(best, -1), jnp.concatenate(indices, -1).astype(jnp.int32)


def kth_largest(values: jax.Array, k: int) -> jax.Array:
    """Along the last axis."""
    return _top_k(values, k)[0][..., -1]


def top_experts(preference: jax.Array, k: int) -> jax.Array:
    """The k best of [..., E], the lower index first among equals. -1 in place of any at -inf."""
    values, experts = _top_k(preference, k)
    return checkpoint_name(jnp.where(values == -jnp.inf, -1, experts), "moe_experts")


def limit_groups(scores: jax.Array, num_groups: int, top_groups: int, counted: int) -> jax.Array:
    """Sets scores [..., E] to -inf outside each token's best groups of neighbouring experts.

    A group's score is the sum of its best `counted` (DeepSeek-V3, arXiv:2412.19437).
    """
    grouped = scores.reshape(*scores.shape[:-1], num_groups, scores.shape[-1] // num_groups)
    best = _top_k(grouped, counted)[0]
    worth = jnp.where(best[..., 0] == -jnp.inf, -jnp.inf, best.sum(-1, where=best != -jnp.inf))
    kept = is_chosen(_top_k(worth, top_groups)[1], num_groups)
    return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)


def apply_capacity(experts: jax.Array, num_experts: int, capacity: jax.Array | int) -> jax.Array:
    """Sets to -1 each assignment that finds its expert already holding `capacity` tokens.

    Earlier tokens are served first, so that no token's fate depends on the text after it.
    """
    chosen = one_hot(experts.reshape(-1, experts.shape[-1]), num_experts)
    place = jnp.cumsum(chosen.any(-2), axis=0)
    over = (chosen & (place > capacity)[:, None]).any(-1)
    return jnp.where(over.reshape(experts.shape), -1, experts)
