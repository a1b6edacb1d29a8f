"""Cuts a step's tokens into tiles, for attention over a paged KV cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Segments(NamedTuple):
    """A *segment* is the tokens of one sequence within one tile.

    Each field is [segments]. One that is not in use has a `last_position` of -1.
    """

    tile: jax.Array
    sequence: jax.Array
    tile_position: jax.Array  # Where the tile's first token would stand in that sequence.
    first_position: jax.Array
    last_position: jax.Array


def find_segments(
    sequences: jax.Array, positions: jax.Array, max_sequences: int, per_tile: int
) -> tuple[Segments, jax.Array]:
    """For each token's sequence or -1, and its position. Also returns each token's segment."""
    tokens = jnp.arange(len(sequences))
    is_real = sequences >= 0
    if len(tokens) <= max_sequences and per_tile == 1:
        last_position = jnp.where(is_real, positions, -1)
        return Segments(tokens, sequences, positions, positions, last_position), tokens
    begins = is_real & ((tokens % per_tile == 0) | (sequences != jnp.roll(sequences, 1)))
    own = jnp.cumsum(begins) - 1
    count = min(len(tokens), -(-len(tokens) // per_tile) + max_sequences - 1)
    members = (own[None] == jnp.arange(count)[:, None]) & is_real[None]
    first = members.argmax(1)
    last_position = jnp.where(members, positions[None], -1).max(1)
    tile_position = positions[first] - first % per_tile
    segments = Segments(
        first // per_tile, sequences[first], tile_position, positions[first], last_position
    )
    return segments, own
