"""How much memory `--expert_memory=auto` gives to experts."""

import jax
import jax.numpy as jnp

from moe_jax.model import Transformer
from moe_jax.model.counts import expert_bytes, kv_values

LONG_CHUNK = 4096  # Behind a cache a step takes so many tokens, since it reads most experts once.

_USUAL_KV_TOKENS = 4096
_RUNTIME_BYTES = 500 * 10**6  # What compiling and the tokenizer add to a process.
_USED_SHARE = 0.95
_ARRAY_PADDING = 2 * 4096  # At most, since a read starts and ends on one of the disk's blocks.


def working_bytes(model: Transformer, kv_bytes: int | None = None) -> int:
    """An estimate of what inference needs beside weights. `kv_bytes` is the KV cache's limit."""
    config = model.config
    size = jnp.dtype(config.dtype).itemsize
    if kv_bytes is None:
        kv_bytes = _USUAL_KV_TOKENS * kv_values(model) * size
    widest = max(config.d_model, config.num_heads * config.head_size)
    activations = LONG_CHUNK * 4 * (model.moe.top_k * config.d_model + 6 * widest)
    return _RUNTIME_BYTES + kv_bytes + activations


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
