"""What a mixer is."""

import abc

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from moe_jax.model.mixers.state import Places, State, StateSpec


def or_counted(positions: jax.Array | None, length: int) -> jax.Array:
    return jnp.arange(length) if positions is None else positions


class Mixer(nnx.Module):
    """The part of a block that mixes positions, such as attention. It owns its state.

    If it has a choice of kernels, it keeps that in an attribute `backend`, which loading sets.
    """

    @property
    @abc.abstractmethod
    def state_spec(self) -> StateSpec:
        """What it keeps for a sequence between the engine's steps."""

    @abc.abstractmethod
    def __call__(self, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Mixes whole sequences, [B, S, D] -> [B, S, D].

        If a row packs several documents, `positions` [B, S] are each token's within its own.
        Nothing may then pass from one document to the next.
        """

    @abc.abstractmethod
    def extend(self, x: jax.Array, state: State, places: Places) -> tuple[jax.Array, State]:
        """Mixes a step's tokens [1, T, D] with what came before them, and returns the new state."""

    def reads_whole_table(self, dtype: DTypeLike) -> bool:
        """Whether its work grows with the page table's width, which the engine then keeps small."""
        return False

    def mixing_flops(self, seq_len: int) -> float:
        """FLOPs for one token, on average over a sequence, beside the products with its weights."""
        return 0
