"""Mixers: the part of a block through which a token sees those before it."""

from moe_jax.model.mixers.attention import Attention, AttentionSpec
from moe_jax.model.mixers.mixer import PAGE_SIZE, Mixer, Places, State, StateSpec

__all__ = ["PAGE_SIZE", "Attention", "AttentionSpec", "Mixer", "Places", "State", "StateSpec"]
