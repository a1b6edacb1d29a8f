"""Which replica of its expert each token goes to, when a mesh holds several."""

import math

import jax
import jax.numpy as jnp

from moe_jax.experts.rows import count_by_expert
from moe_jax.trees import Array

# A step of up to this many tokens costs what it reads, and a second replica would be a second read.
_FEW_TOKENS = 64
_ROUNDS = 8
_ROUNDING = 1e-3  # So that the first replica's share surely starts at or before every lot.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # Its multiples fall evenly between 0 and 1.


def _shares(is_held: jax.Array, load: jax.Array) -> jax.Array:
    """[E, devices] of each expert's tokens. Each round moves some from busy to idle devices."""
    shares = is_held / is_held.sum(1, keepdims=True)
    for _ in range(_ROUNDS):
        busy = 1 + (load[:, None] * shares).sum(0, keepdims=True)
        shares *= (busy.mean() / busy) ** 2  # A higher power overshoots, and a lower one is slow.
        shares /= shares.sum(1, keepdims=True)
    return shares


def choose_slots(slots: Array, experts: jax.Array) -> jax.Array:
    """For each of the chosen experts [T, K], the replica's slot that evens out the devices' loads.

    `slots` [E, devices] has each expert's slot on each device, or -1. An expert of -1 gets -1.
    """
    slots = jnp.asarray(slots)
    if len(experts) <= _FEW_TOKENS or slots.shape[1] == 1:
        return jnp.where(experts >= 0, slots.max(1)[experts], -1)
    is_held = slots >= 0
    shares = _shares(is_held, count_by_expert(experts, len(slots)))
    starts = jnp.cumsum(shares, 1) - shares
    lots = jnp.arange(len(experts)) * _GOLDEN_RATIO % 1
    # The last replica whose share starts at or before the token's lot. Slots rise with the device.
    is_reached = starts[experts] <= lots[:, None, None] + _ROUNDING
    return jnp.where(experts >= 0, jnp.where(is_reached, slots[experts], -1).max(-1), -1)
