"""Mixers: the part of a block through which a token sees those before it."""

from moe_jax.model.mixers.attention import Attention, AttentionSpec
from moe_jax.model.mixers.delta import DeltaNet, DeltaSpec
from moe_jax.model.mixers.latent import LatentAttention, LatentSpec
from moe_jax.model.mixers.mixer import Mixer
from moe_jax.model.mixers.state import PAGE_SIZE, Places, Room, Runs, State, StateSpec

__all__ = [
    "PAGE_SIZE",
    "Attention",
    "AttentionSpec",
    "DeltaNet",
    "DeltaSpec",
    "LatentAttention",
    "LatentSpec",
    "Mixer",
    "Places",
    "Room",
    "Runs",
    "State",
    "StateSpec",
]
