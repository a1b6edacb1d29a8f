"""Measures of a layer's load. Each takes counts [..., E] and keeps the leading axes."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jax.typing import ArrayLike


def load_share(load: ArrayLike) -> jax.Array:
    """[..., E] each expert's share of the assignments; all 0 if there are none."""
    load = jnp.asarray(load, jnp.float32)
    total = load.sum(-1, keepdims=True)
    return load / jnp.where(total > 0, total, 1)


def load_std(load: ArrayLike) -> jax.Array:
    """The population standard deviation of the shares."""
    return load_share(load).std(-1)


def imbalance(load: ArrayLike) -> jax.Array:
    """(max - mean) / mean: 0 at even load, E - 1 when one expert takes everything."""
    share = load_share(load)
    return jnp.maximum(share.max(-1) * share.shape[-1] - 1, 0)


def dead_experts(load: ArrayLike) -> jax.Array:
    """How many experts got no token."""
    return jnp.sum(jnp.asarray(load) == 0, axis=-1)


def entropy(load: ArrayLike) -> jax.Array:
    """Entropy of the shares in bits: log2 E at even load."""
    return entr(load_share(load)).sum(-1) / math.log(2)


def collapse_threshold(num_experts: int, top_k: ArrayLike) -> jax.Array:
    """3/8 of the way from log2 k, the least entropy that top-k allows, to log2 E.

    If tokens get different numbers of experts, `top_k` is their mean.
    """
    least = jnp.log2(jnp.maximum(jnp.asarray(top_k, jnp.float32), 1))
    return least + 3 / 8 * (math.log2(num_experts) - least)


def collapsed(load: ArrayLike, top_k: ArrayLike) -> jax.Array:
    """Whether a layer that got tokens has its entropy under `collapse_threshold`."""
    load = jnp.asarray(load)
    rounding = 1e-5  # With k = E the entropy is the threshold itself.
    low = entropy(load) < collapse_threshold(load.shape[-1], top_k) - rounding
    return low & load.any(-1)
