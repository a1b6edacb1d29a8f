"""AdamW in three groups, each with its own learning rate and clipping norm."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from moe_jax.config import OptimizerConfig
from moe_jax.trees import path_names

GROUPS = ("router", "experts", "rest")


def group_labels(params: Any) -> Any:
    """Each parameter's group. Shared experts see every token, so they count among the rest."""

    def label(path: tuple, _: Any) -> str:
        return next((group for group in GROUPS if group in path_names(path)), "rest")

    return jax.tree.map_with_path(label, params)


def group_norms(grads: Any) -> dict[str, jax.Array]:
    """Each group's gradient norm, before clipping."""
    labelled = list(zip(jax.tree.leaves(group_labels(grads)), jax.tree.leaves(grads), strict=True))
    return {
        group: jnp.float32(optax.tree.norm([grad for label, grad in labelled if label == group]))
        for group in GROUPS
    }


def rate_factor(config: OptimizerConfig, steps: int, step: ArrayLike) -> jax.Array:
    """The share of the peak rate used after `step` steps: a linear warm-up, then the decay.

    It is above 0 from the first step, so that a very short run learns too.
    """
    warmup = max(1, round(config.warmup_fraction * steps))
    span, final = max(1, steps - warmup), config.final_rate_fraction
    decay = {
        "cosine": optax.cosine_decay_schedule(1.0, span, final),
        "linear": optax.linear_schedule(1.0, final, span),
        "constant": optax.constant_schedule(1.0),
    }[config.decay]
    step = jnp.asarray(step)
    return jnp.where(step < warmup, (step + 1) / warmup, decay(step - warmup))


def _setting(config: OptimizerConfig, group: str, name: str) -> float:
    own = None if group == "rest" else getattr(getattr(config, group), name)
    return getattr(config, name) if own is None else own


def init_moments(params: Any) -> optax.OptState:
    return optax.scale_by_adam().init(params)


def adamw_step(
    config: OptimizerConfig,
    factor: jax.Array,
    params: Any,
    moments: optax.OptState,
    grads: Any,
    norms: dict[str, jax.Array],
) -> tuple[Any, optax.OptState]:
    """New parameters and moments. Each group is clipped, and moves at `factor` of its rate."""

    def by_group(scales: dict[str, jax.Array]) -> optax.GradientTransformation:
        return optax.partition({g: optax.scale(scales[g]) for g in GROUPS}, group_labels)

    if config.clip_together:
        norms = dict.fromkeys(GROUPS, optax.tree.norm(norms))
    # A plain factor fuses into the update, where Optax's clip writes out another gradient.
    clip = by_group(
        {g: jnp.minimum(1, _setting(config, g, "clip_norm") / norms[g]) for g in GROUPS}
    )
    descend = optax.chain(
        # Norm scales and noise scales should not be pulled towards 0.
        optax.add_decayed_weights(config.weight_decay, jax.tree.map(lambda p: p.ndim > 1, params)),
        by_group({g: -factor * _setting(config, g, "learning_rate") for g in GROUPS}),
    )
    updates, _ = clip.update(grads, clip.init(params))
    updates, moments = optax.scale_by_adam(config.b1, config.b2).update(updates, moments)
    updates, _ = descend.update(updates, descend.init(params), params)
    return optax.apply_updates(params, updates), moments
