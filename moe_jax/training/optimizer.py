"""AdamW and Muon in three groups, each with its own method, learning rate and clipping norm."""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from moe_jax.config import OptimizerConfig
from moe_jax.kernels.backends import target_platform
from moe_jax.parameters import ParamInfo, map_parameters, named_infos
from moe_jax.training.muon import scale_by_muon
from moe_jax.trees import PyTree, named_leaves

GROUPS = ("router", "experts", "rest")

ByGroup = dict[str, jax.Array]


def group_of(info: ParamInfo) -> str:
    """Shared experts see every token, so they count among the rest."""
    return {"router": "router", "expert": "experts"}.get(info.role, "rest")


def _stacked_by_shape(arrays: list[jax.Array]) -> list[jax.Array]:
    """An accelerator sums each stack in one kernel, without making it."""
    by_shape = collections.defaultdict(list)
    for array in arrays:
        by_shape[array.shape].append(array)
    return list(map(jnp.stack, by_shape.values()))


def group_norms(grads: nnx.State) -> ByGroup:
    """Each group's gradient norm, before clipping."""
    infos = named_infos(grads)
    members: dict[str, list[jax.Array]] = {group: [] for group in GROUPS}
    for name, grad in named_leaves(grads).items():
        members[group_of(infos[name])].append(grad)
    if target_platform() != "cpu":
        members = {group: _stacked_by_shape(own) for group, own in members.items()}
    return {group: jnp.float32(optax.tree.norm(own)) for group, own in members.items()}


def learning_rate_factor(config: OptimizerConfig, steps: int, step: ArrayLike) -> jax.Array:
    """The share of the peak learning rate after `step` steps: warm-up, any stable part, and decay.

    It is above 0 from the first step, so that a very short run learns too.
    """
    warmup = max(1, round(config.warmup_fraction * steps))
    first_decayed = max(warmup, steps - round(config.decay_fraction * steps))
    span = max(1, steps - first_decayed)
    decay = {
        "cosine": optax.cosine_decay_schedule(1.0, span, config.final_rate_fraction),
        "linear": optax.linear_schedule(1.0, config.final_rate_fraction, span),
        "constant": optax.constant_schedule(1.0),
    }[config.decay]
    step = jnp.asarray(step)
    return jnp.where(
        step < warmup, (step + 1) / warmup, decay(jnp.maximum(step - first_decayed, 0))
    )


def _setting(config: OptimizerConfig, group: str, name: str) -> PyTree:
    own = None if group == "rest" else getattr(getattr(config, group), name)
    return getattr(config, name) if own is None else own


def _scaled(updates: nnx.State, factors: ByGroup) -> nnx.State:
    return map_parameters(lambda update, info: factors[group_of(info)] * update, updates)


class _Moments(NamedTuple):
    adam: optax.OptState
    muon: optax.OptState


def _directions(config: OptimizerConfig, backend: str) -> optax.GradientTransformation:
    """Muon is for matrices between hidden values. Embeddings, the head and vectors keep Adam."""
    adam = optax.scale_by_adam(config.b1, config.b2)
    if all(_setting(config, group, "method") == "adamw" for group in GROUPS):
        return adam
    muon = scale_by_muon(config.muon_momentum, config.muon_steps, backend)

    def takes_muon(_path: object, variable: nnx.Variable) -> bool:
        info = variable.get_metadata().get("info")
        if info is None or not info.is_matrix or info.role in ("embedding", "head", "other"):
            return False
        return _setting(config, group_of(info), "method") == "muon"

    def init(params: nnx.State) -> _Moments:
        matrices, others = nnx.split_state(params, takes_muon, ...)
        return _Moments(adam.init(others), muon.init(matrices))

    def update(grads: nnx.State, moments: _Moments, _: object = None) -> tuple[nnx.State, _Moments]:
        matrices, others = nnx.split_state(grads, takes_muon, ...)
        others, adam_moments = adam.update(others, moments.adam)
        matrices, muon_moments = muon.update(matrices, moments.muon)
        return nnx.merge_state(matrices, others), _Moments(adam_moments, muon_moments)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def by_group(
    config: OptimizerConfig,
    factor: ArrayLike = 1.0,
    norms: ByGroup | None = None,
    backend: str = "auto",
) -> optax.GradientTransformation:
    """For one step, at `factor` of the peak learning rates and with these gradient norms."""
    directions = _directions(config, backend)

    def update(
        grads: nnx.State, moments: optax.OptState, params: nnx.State
    ) -> tuple[nnx.State, optax.OptState]:
        own_norms = norms or group_norms(grads)
        if config.clip_together:
            own_norms = dict.fromkeys(GROUPS, optax.tree.norm(own_norms))
        # A plain factor fuses into the update, where Optax's clip writes out another gradient.
        clips = {g: jnp.minimum(1, _setting(config, g, "clip_norm") / own_norms[g]) for g in GROUPS}
        updates, moments = directions.update(_scaled(grads, clips), moments)
        # Norm scales, biases and noise scales should not be pulled towards 0.
        is_matrix = map_parameters(lambda _, info: info.is_matrix, params)
        decay = optax.add_decayed_weights(config.weight_decay, is_matrix)
        updates, _ = decay.update(updates, decay.init(params), params)
        rates = {g: -jnp.asarray(factor) * _setting(config, g, "learning_rate") for g in GROUPS}
        return _scaled(updates, rates), moments

    return optax.GradientTransformation(directions.init, update)
