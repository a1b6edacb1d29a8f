"""From tokens to experts and gates: noisy top-k (Shazeer et al., arXiv:1701.06538)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from moe_jax.config import MoEConfig
from moe_jax.routing import losses
from moe_jax.routing.record import Controls, Routing
from moe_jax.routing.selection import apply_capacity, is_chosen, limit_groups, one_hot, top_experts


class RouterParams(NamedTuple):
    """A router's float32 arrays. Those that its config does not use are None."""

    weight: jax.Array  # [D, E], or [H, E] after a hidden layer
    hidden: jax.Array | None = None  # [D, H]
    log_noise: jax.Array | None = None  # [E] θ, the learned log of the noise scale
    bias: jax.Array | None = None  # [E] moved by `update_bias`, never by the optimizer


def init_router(config: MoEConfig, key: jax.Array) -> RouterParams:
    """A new router whose logits have about unit variance for normalised tokens."""
    init = jax.nn.initializers.variance_scaling(1, "fan_in", "uniform", dtype=jnp.float32)
    weight_key, hidden_key = jax.random.split(key)
    mlp, experts = config.router == "mlp", config.num_experts
    width = config.router_hidden if mlp else config.d_model
    return RouterParams(
        weight=init(weight_key, (width, experts)),
        hidden=init(hidden_key, (config.d_model, width)) if mlp else None,
        log_noise=jnp.zeros(experts, jnp.float32) if config.learn_noise else None,
        bias=jnp.zeros(experts, jnp.float32) if config.bias_rate else None,
    )


def router_logits(params: RouterParams, x: jax.Array) -> jax.Array:
    """[..., D] -> [..., E], in full float32: coarser logits choose other experts."""

    def project(x: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.dot(x.astype(jnp.float32), weight.astype(jnp.float32), precision="highest")

    if params.hidden is not None:
        x = jax.nn.silu(project(x, params.hidden))
    return project(x, params.weight)


def noise_scale(
    config: MoEConfig, step: ArrayLike, log_noise: jax.Array | None = None
) -> jax.Array:
    """σ(t) = σ₀ · exp(θ - β·t)."""
    theta = 0.0 if log_noise is None else log_noise
    return config.noise_std * jnp.exp(theta - config.noise_decay * jnp.asarray(step, jnp.float32))


def _log_scores(config: MoEConfig, logits: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(logits) if config.scores == "softmax" else jax.nn.log_sigmoid(logits)


def _probabilities(config: MoEConfig, logits: jax.Array) -> jax.Array:
    """Scores scaled to sum to 1."""
    return jax.nn.softmax(logits if config.scores == "softmax" else jax.nn.log_sigmoid(logits))


def _choose(
    config: MoEConfig, logits: jax.Array, bias: jax.Array | None, controls: Controls
) -> jax.Array:
    logits = stop_gradient(logits)
    # Scores rank as logits do, but they saturate into false ties. So use them only if needed.
    preference = logits
    if bias is not None or config.num_groups > 1:
        preference = jnp.exp(_log_scores(config, logits))
    if bias is not None:
        preference += jnp.broadcast_to(stop_gradient(bias), logits.shape)
    if controls.allowed is not None:
        if controls.allowed.dtype != bool:
            raise ValueError(f"allowed must be booleans [..., E], got {controls.allowed.dtype}")
        preference = jnp.where(
            jnp.broadcast_to(controls.allowed, logits.shape), preference, -jnp.inf
        )
    if config.num_groups > 1:
        preference = limit_groups(
            preference, config.num_groups, config.top_groups, config.scored_per_group
        )
    if controls.forced is not None:
        forced = one_hot(jnp.broadcast_to(controls.forced, logits.shape[:-1]), config.num_experts)
        preference = jnp.where(forced, jnp.inf, preference)
    experts = top_experts(preference, config.top_k)
    if controls.top_k is not None:
        slot = jnp.broadcast_to(jnp.arange(config.top_k), experts.shape)
        limit = jnp.broadcast_to(controls.top_k, logits.shape[:-1])[..., None]
        experts = jnp.where(slot < limit, experts, -1)
    return experts


def _gates(
    config: MoEConfig, logits: jax.Array, choice_logits: jax.Array, experts: jax.Array
) -> jax.Array:
    def pick(values: jax.Array) -> jax.Array:
        return jnp.where(experts >= 0, jnp.take_along_axis(values, experts, -1, mode="clip"), 0)

    if config.renormalizes:
        # A softmax's denominator cancels here, so it is never computed.
        picked = pick(logits) if config.scores == "softmax" else jax.nn.log_sigmoid(pick(logits))
        gates = jax.nn.softmax(jnp.where(experts >= 0, picked, jnp.finfo(jnp.float32).min))
    else:
        gates = jnp.exp(pick(_log_scores(config, logits)))
    if config.estimator == "gates":
        return gates
    # The choice itself is 1 going forward, and the probability of making it going backward.
    temperature = config.temperature if config.estimator == "gumbel" else 1
    soft = pick(_probabilities(config, choice_logits / temperature))
    return gates * (1 + (soft - stop_gradient(soft)))


def route(
    params: RouterParams,
    x: jax.Array,
    config: MoEConfig,
    *,
    mask: jax.Array | None = None,
    key: jax.Array | None = None,
    step: ArrayLike = 0,
    noise: ArrayLike | None = None,
    controls: Controls | None = None,
) -> Routing:
    """Chooses experts and gates for tokens x [..., D].

    Args:
        params: the router's arrays.
        x: the tokens. The axis before the last is the sequence.
        config: how to route.
        mask: [...] False for padding, which gets no expert and counts in no loss or measure.
        key: a random key in training, which turns on noise and capacity. None in evaluation.
        step: the training step, by which the noise decays.
        noise: σ₀ · exp(-β·t), in place of what the config and the step give. It may be traced.
        controls: limits on the choice.
    """
    mask = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask)
    if mask.shape != x.shape[:-1] or jnp.issubdtype(mask.dtype, jnp.floating):
        raise ValueError(f"mask must be booleans {x.shape[:-1]}, got {mask.dtype} {mask.shape}")
    mask, controls = mask.astype(bool), controls or Controls()
    if controls.tenant is not None:
        x = x + jnp.broadcast_to(controls.tenant, x.shape)
    clean = router_logits(params, jnp.where(mask[..., None], x, 0))

    logits = choice_logits = clean
    if key is not None:
        noise_key, gumbel_key = jax.random.split(key)
        if config.noise_std or noise is not None:
            scale = noise_scale(config, step) if noise is None else noise
            scale = scale if params.log_noise is None else scale * jnp.exp(params.log_noise)
            scale = jnp.broadcast_to(scale, clean.shape)
            logits = choice_logits = clean + scale * jax.random.normal(noise_key, clean.shape, "f")
        if config.estimator == "gumbel":
            choice_logits = logits + jax.random.gumbel(gumbel_key, clean.shape, "f")

    experts = _choose(config, choice_logits, params.bias, controls)
    experts = jnp.where(mask[..., None], experts, -1)
    chosen = is_chosen(experts, config.num_experts)
    gates = _gates(config, logits, choice_logits, experts)
    load = chosen.sum(tuple(range(chosen.ndim - 1)), dtype=jnp.int32)

    if key is not None and config.capacity_factor:
        # The margin keeps a product such as 1.1 · 10 from rounding up to 12.
        even_share = load.sum() * (config.capacity_factor * (1 - 1e-6) / config.num_experts)
        experts = apply_capacity(experts, config.num_experts, jnp.ceil(even_share))

    probs = _probabilities(config, clean)
    return Routing(
        experts=experts,
        gates=jnp.where(experts >= 0, gates, 0),
        load=load,
        dropped=load.sum() - jnp.sum(experts >= 0),
        balance_loss=losses.balance_loss(config.balance_loss, chosen, probs, mask),
        z_loss=losses.z_loss(clean, mask),
    )
