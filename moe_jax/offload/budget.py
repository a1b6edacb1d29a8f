"""How much memory `--expert_memory=auto` gives to experts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from moe_jax.model import Transformer
from moe_jax.model.counts import expert_bytes, state_values

LONG_CHUNK = 4096  # Behind a cache a step takes so many tokens, since it reads most experts once.

SLOTS_PER_SEQUENCE = 3  # Of recurrent state: one to read, one to write, and a snapshot.

_USUAL_KV_TOKENS = 4096
_RUNTIME_BYTES = 500 * 10**6  # What compiling and the tokenizer add to a process.
_USED_SHARE = 0.95
_ARRAY_PADDING = 2 * 4096  # At most, since a read starts and ends on one of the disk's blocks.


class Demand(NamedTuple):
    """The most that a server's sequences may take."""

    kv_bytes: int
    sequences: int


def working_bytes(model: Transformer, demand: Demand | None = None) -> int:
    """An estimate of what inference needs beside weights. By default it is for one sequence."""
    config = model.config
    values = state_values(model)
    usual = values.paged(_USUAL_KV_TOKENS) * jnp.dtype(config.dtype).itemsize
    kv_bytes, sequences = demand or Demand(usual, 1)
    recurrent = SLOTS_PER_SEQUENCE * sequences * 4 * values.per_sequence
    widest = max(config.d_model, config.num_heads * config.head_size)
    activations = LONG_CHUNK * 4 * (model.moe.top_k * config.d_model + 6 * widest)
    return _RUNTIME_BYTES + kv_bytes + recurrent + activations


def least_budget(model: Transformer, devices: int = 1) -> int:
    """What a cache needs on each device: room for its share of one layer's experts."""
    layers = model.moe_layers.values()
    arrays = max((len(jax.tree.leaves(layer.experts.params)) for layer in layers), default=0)
    return -(-model.moe.num_experts // devices) * (expert_bytes(model) + arrays * _ARRAY_PADDING)


def memory_for(budget: int, dense_bytes: int, working: int) -> float:
    """How much must be free for `room_for_experts` to give that budget."""
    return (budget + dense_bytes + working) / _USED_SHARE


def room_for_experts(free_bytes: float, dense_bytes: int, working: int) -> int:
    return int(_USED_SHARE * free_bytes) - dense_bytes - working
