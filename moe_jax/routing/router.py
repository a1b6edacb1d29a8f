"""From tokens to experts and gates: noisy top-k (Shazeer et al., arXiv:1701.06538)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from moe_jax.config import MoEConfig
from moe_jax.errors import require
from moe_jax.registry import BALANCE_LOSSES
from moe_jax.routing import losses
from moe_jax.routing.record import Controls, Decision, Routing
from moe_jax.routing.selection import apply_capacity, is_chosen, limit_groups, one_hot, top_experts

_BARRED_LOGIT = -1e9

# From logits, the mask, controls and, in training, a key for Gumbel noise, to every expert's gate.
Choose = Callable[[jax.Array, jax.Array, Controls, jax.Array | None], jax.Array]


class RouterParams(NamedTuple):
    """A router's float32 arrays. Those that its config does not use are None."""

    weight: jax.Array  # [D, E], or [H, E] after a hidden layer
    hidden: jax.Array | None = None  # [D, H]
    log_noise: jax.Array | None = None  # [E] θ, the learned log of the noise scale
    bias: jax.Array | None = None  # [E] moved by `update_bias`, never by the optimizer
    logit_bias: jax.Array | None = None  # [E]


def _require_built_in(config: MoEConfig) -> None:
    require(
        config.router in ("linear", "mlp"),
        f"the router {config.router!r} is a module, so only `moe_jax.MoE` can run it",
    )


def init_router(config: MoEConfig, key: jax.Array) -> RouterParams:
    """A new linear or MLP router, whose logits have about unit variance for normalised tokens."""
    _require_built_in(config)
    init = jax.nn.initializers.variance_scaling(1, "fan_in", "uniform", dtype=jnp.float32)
    weight_key, hidden_key = jax.random.split(key)
    is_mlp = config.router == "mlp"
    width = config.router_hidden if is_mlp else config.d_model
    return RouterParams(
        weight=init(weight_key, (width, config.num_experts)),
        hidden=init(hidden_key, (config.d_model, width)) if is_mlp else None,
        log_noise=jnp.zeros(config.num_experts, jnp.float32) if config.learn_noise else None,
        bias=jnp.zeros(config.num_experts, jnp.float32) if config.has_selection_bias else None,
        logit_bias=jnp.zeros(config.num_experts, jnp.float32) if config.router_bias else None,
    )


def router_logits(params: RouterParams, x: jax.Array) -> jax.Array:
    """[..., D] -> [..., E], in full float32: coarser logits choose other experts."""

    def project(x: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.dot(x.astype(jnp.float32), weight.astype(jnp.float32), precision="highest")

    if params.hidden is not None:
        x = jax.nn.silu(project(x, params.hidden))
    logits = project(x, params.weight)
    if params.logit_bias is None:
        return logits
    return logits + jnp.broadcast_to(params.logit_bias, logits.shape)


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


def _barred(values: jax.Array, controls: Controls) -> jax.Array:
    """[..., E] with -inf for the experts that are not allowed."""
    if controls.allowed is None:
        return values
    if controls.allowed.dtype != bool:
        raise ValueError(f"allowed must be booleans [..., E], got {controls.allowed.dtype}")
    return jnp.where(jnp.broadcast_to(controls.allowed, values.shape), values, -jnp.inf)


def _preference(
    config: MoEConfig, logits: jax.Array, bias: jax.Array | None, controls: Controls
) -> jax.Array:
    """[..., E] what top-k ranks by, with -inf for the experts that it may not take."""
    # Scores rank as logits do, but they saturate into false ties. So use them only if needed.
    preference = logits
    if bias is not None or config.num_groups > 1:
        preference = jnp.exp(_log_scores(config, logits))
    if bias is not None:
        preference += jnp.broadcast_to(bias, logits.shape)
    preference = _barred(preference, controls)
    if config.num_groups > 1:
        preference = limit_groups(
            preference, config.num_groups, config.top_groups, config.scored_per_group
        )
    return preference


def _fill_slots(config: MoEConfig, preference: jax.Array, controls: Controls) -> jax.Array:
    """[..., K] the most preferred experts, after any forced one and within a lowered k."""
    preference = stop_gradient(preference)
    tokens = preference.shape[:-1]
    if controls.forced is not None:
        forced = one_hot(jnp.broadcast_to(controls.forced, tokens), config.num_experts)
        preference = jnp.where(forced, jnp.inf, preference)
    experts = top_experts(preference, config.top_k)
    if controls.replayed is not None:
        is_replayed = jnp.any(controls.replayed >= 0, axis=-1, keepdims=True)
        experts = jnp.where(is_replayed, controls.replayed, experts)
    if controls.top_k is not None:
        slot = jnp.broadcast_to(jnp.arange(config.top_k), experts.shape)
        limit = jnp.broadcast_to(controls.top_k, tokens)[..., None]
        experts = jnp.where(slot < limit, experts, -1)
    return experts


def _pick(values: jax.Array, experts: jax.Array) -> jax.Array:
    return jnp.where(experts >= 0, jnp.take_along_axis(values, experts, -1, mode="clip"), 0)


def _gates(
    config: MoEConfig, logits: jax.Array, choice_logits: jax.Array, experts: jax.Array
) -> jax.Array:
    pick = functools.partial(_pick, experts=experts)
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


def top_k_choice(
    config: MoEConfig,
    logits: jax.Array,
    bias: jax.Array | None,
    controls: Controls,
    gumbel_key: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The experts [..., K] and their gates, by the config's scores, groups and estimator."""
    choice_logits = logits
    if gumbel_key is not None and config.estimator == "gumbel":
        choice_logits += jax.random.gumbel(gumbel_key, logits.shape, jnp.float32)
    experts = _fill_slots(config, _preference(config, choice_logits, bias, controls), controls)
    return experts, _gates(config, logits, choice_logits, experts)


def _own_choice(
    config: MoEConfig, gates: jax.Array, mask: jax.Array, controls: Controls
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A token's slots take its largest gates of [..., E]. Also counts those that found no slot."""
    shape = getattr(gates, "shape", type(gates).__name__)
    if shape != (*mask.shape, config.num_experts):
        raise ValueError(f"choose must return a gate for each expert, [..., E]; got {shape}")
    gates = gates.astype(jnp.float32)
    imposed = []
    if controls.forced is not None:
        imposed.append(jnp.broadcast_to(controls.forced, mask.shape)[..., None])
    if controls.replayed is not None:
        imposed.append(controls.replayed)
    if imposed:  # One that the router gave no gate gets the token's mean one.
        is_imposed = is_chosen(jnp.concatenate(imposed, -1), config.num_experts)
        count = jnp.sum(gates != 0, axis=-1, keepdims=True)
        mean = jnp.where(count > 0, gates.sum(-1, keepdims=True) / jnp.maximum(count, 1), 1)
        gates = jnp.where(is_imposed & (gates == 0), mean, gates)
    preference = _barred(jnp.where(gates != 0, jnp.abs(gates), -jnp.inf), controls)
    experts = _fill_slots(config, preference, controls)
    wanted = jnp.sum(preference != -jnp.inf, axis=-1, dtype=jnp.int32)
    overflow = jnp.sum(jnp.maximum(wanted - config.top_k, 0), where=mask)
    return experts, _pick(gates, experts), overflow


class Rules(NamedTuple):
    """The functions and arrays that define a router's choice. Without `choose`, it is top-k."""

    logits: Callable[[jax.Array], jax.Array]
    log_noise: jax.Array | None
    bias: jax.Array | None
    choose: Choose | None = None


def decide(
    rules: Rules,
    x: jax.Array,
    config: MoEConfig,
    *,
    mask: jax.Array | None = None,
    key: jax.Array | None = None,
    step: ArrayLike = 0,
    noise: ArrayLike | None = None,
    controls: Controls | None = None,
) -> Decision:
    """The first half of `route`, with the same arguments."""
    mask = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask)
    if mask.shape != x.shape[:-1] or jnp.issubdtype(mask.dtype, jnp.floating):
        raise ValueError(f"mask must be booleans {x.shape[:-1]}, got {mask.dtype} {mask.shape}")
    mask = mask.astype(bool)
    controls = controls or Controls()
    if controls.tenant is not None:
        x = x + jnp.broadcast_to(controls.tenant, x.shape)
    # Padding may hold NaN. It becomes ones, since at zero a norm would have no gradient.
    clean = rules.logits(jnp.where(mask[..., None], x, 1).astype(jnp.float32))
    if clean.shape != (*mask.shape, config.num_experts):
        raise ValueError(f"logits must map [..., D] to [..., E], got {x.shape} to {clean.shape}")

    logits = clean
    gumbel_key = None
    if key is not None:
        noise_key, gumbel_key = jax.random.split(key)
        if config.noise_std or noise is not None:
            scale = noise_scale(config, step) if noise is None else noise
            scale = scale if rules.log_noise is None else scale * jnp.exp(rules.log_noise)
            draws = jax.random.normal(noise_key, clean.shape, jnp.float32)
            logits += jnp.broadcast_to(scale, clean.shape) * draws

    if rules.choose is None:
        experts, gates = top_k_choice(config, logits, rules.bias, controls, gumbel_key)
        overflow = jnp.int32(0)
    else:
        # Far below the others but finite, so that a barred expert causes no NaN in any formula.
        open_logits = jnp.maximum(_barred(logits, controls), _BARRED_LOGIT)
        every_gate = rules.choose(open_logits, mask, controls, gumbel_key)
        experts, gates, overflow = _own_choice(config, every_gate, mask, controls)
    experts = jnp.where(mask[..., None], experts, -1)
    gates = jnp.where(experts >= 0, gates, 0)
    even_bias = None
    if key is not None and rules.bias is not None and config.bias_update == "quantile":
        scores = jnp.exp(_log_scores(config, stop_gradient(logits)))
        even_bias = losses.even_bias(scores, rules.bias, mask, config.top_k)
    probs = _probabilities(config, clean)
    return Decision(clean, probs, experts, gates, mask, overflow, controls.batch_load, even_bias)


def to_record(
    decision: Decision, config: MoEConfig, balance_loss: Callable[..., jax.Array], training: bool
) -> Routing:
    """The second half of `route`: capacity, the load and the losses that every router has."""
    experts = decision.experts
    load = dataclasses.replace(decision, batch_load=None).load
    if training and config.capacity_factor:
        # The margin keeps a product such as 1.1 · 10 from rounding up to 12.
        even_share = load.sum() * (config.capacity_factor * (1 - 1e-6) / config.num_experts)
        experts = apply_capacity(experts, config.num_experts, jnp.ceil(even_share))
    balance = balance_loss(decision, **config.balance_args)
    if jnp.shape(balance):
        raise ValueError(f"a balance loss must be a scalar, got the shape {jnp.shape(balance)}")
    return Routing(
        experts=experts,
        gates=jnp.where(experts >= 0, config.routed_scale * decision.slot_gates, 0),
        load=load,
        dropped=load.sum() - jnp.sum(experts >= 0) + decision.overflow,
        balance_loss=jnp.asarray(balance, jnp.float32),
        z_loss=losses.z_loss(decision.logits, decision.mask),
        losses={},
        metrics={},
        even_bias=decision.even_bias,
    )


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
    _require_built_in(config)
    rules = Rules(functools.partial(router_logits, params), params.log_noise, params.bias)
    decision = decide(
        rules, x, config, mask=mask, key=key, step=step, noise=noise, controls=controls
    )
    return to_record(decision, config, BALANCE_LOSSES[config.balance_loss], key is not None)
