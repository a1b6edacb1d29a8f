"""What keeps the load even. `load` [..., E] counts assignments; `probs` [..., E] is the mean
router probability of the same tokens. Every loss is 0 where there are no tokens."""

import jax
import jax.numpy as jnp

from moe_jax.config import MoEConfig
from moe_jax.registry import register_balance_loss
from moe_jax.routing.measures import load_share
from moe_jax.routing.record import Decision, Routing, masked_mean
from moe_jax.routing.selection import kth_largest


def std_mean_loss(load: jax.Array, probs: jax.Array) -> jax.Array:
    """std(u) / mean(u), where u has the value of the load's shares and the gradient of `probs`."""
    usage = load_share(load) + (probs - jax.lax.stop_gradient(probs))
    # The square root has no derivative at 0. The counts tell that case without rounding.
    uneven = load.max(-1) > load.min(-1)
    spread = jnp.sqrt(jnp.where(uneven, usage.var(-1), 1))
    return jnp.where(uneven, spread / jnp.where(uneven, usage.mean(-1), 1), 0)


def switch_loss(load: jax.Array, probs: jax.Array) -> jax.Array:
    """E · Σ f·P with Σ f = 1, which is 1 at even load (Fedus et al., arXiv:2101.03961)."""
    return load.shape[-1] * jnp.sum(load_share(load) * probs, axis=-1)


def z_loss(logits: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean of logsumexp(logits)² over real tokens (Zoph et al., arXiv:2202.08906)."""
    return masked_mean(jax.nn.logsumexp(logits, axis=-1) ** 2, mask, tuple(range(mask.ndim)))


@register_balance_loss("std_mean")
def std_mean_balance(decision: Decision) -> jax.Array:
    return std_mean_loss(decision.load, decision.mean(decision.probs))


@register_balance_loss("switch")
def switch_balance(decision: Decision) -> jax.Array:
    return switch_loss(decision.load, decision.mean(decision.probs))


@register_balance_loss("switch_sequence")
def switch_balance_by_sequence(decision: Decision) -> jax.Array:
    """The Switch loss of each sequence, averaged over those that have any real token."""
    mask = decision.mask[None, None]  # So that there is a sequence axis, and one before it.
    load = decision.chosen[None, None].sum(-2)
    probs = masked_mean(decision.probs[None, None], mask[..., None], -2)
    losses = switch_loss(load, probs)
    return masked_mean(losses, mask.any(-1), tuple(range(losses.ndim)))


def auxiliary_loss(routing: Routing, config: MoEConfig) -> jax.Array:
    """What to add to the task's loss: the weighted router losses, averaged over layers."""
    weighted = config.balance_weight * routing.balance_loss + config.z_weight * routing.z_loss
    return jnp.mean(sum(routing.losses.values(), weighted))


def even_bias(scores: jax.Array, bias: jax.Array, mask: jax.Array, top_k: int) -> jax.Array:
    """Quantile balancing: the selection bias [E] that gives each expert k / E of these tokens.

    A token takes an expert whose score [..., E] plus its bias is above α, the token's (k+1)-th best
    such sum. So an expert's bias is the k / E quantile of α - score over the real tokens, centred.
    """
    experts = scores.shape[-1]
    biased = scores + jnp.broadcast_to(bias, scores.shape)
    threshold = kth_largest(biased, min(top_k + 1, experts))
    shortfalls = jnp.where(mask[..., None], threshold[..., None] - scores, jnp.nan)
    quantiles = jnp.nanquantile(shortfalls.reshape(-1, experts), top_k / experts, axis=0)
    return jnp.where(mask.any(), quantiles - quantiles.mean(), bias)


def update_bias(bias: jax.Array, load: jax.Array, rate: float) -> jax.Array:
    """Moves each selection bias by `rate` towards even load (Wang et al., arXiv:2408.15664)."""
    excess = (load - load.min(-1, keepdims=True)).astype(jnp.float32)  # Exact for large counts.
    return bias + rate * jnp.sign(excess.mean(-1, keepdims=True) - excess)
