"""How much memory `--expert_memory=auto` gives to experts."""

import jax.numpy as jnp

from moe_jax.model import Transformer
from moe_jax.model.counts import kv_values

LONG_CHUNK = 4096  # Behind a cache a step takes so many tokens, since it reads most experts once.

_USUAL_KV_TOKENS = 4096
_RUNTIME_BYTES = 500 * 10**6  # What compiling and the tokenizer add to a process.
_USED_SHARE = 0.95


def working_bytes(model: Transformer, kv_bytes: int | None = None) -> int:
    """An estimate of what inference needs beside weights. `kv_bytes` is the KV cache's limit."""
    config = model.config
    size = jnp.dtype(config.dtype).itemsize
    if kv_bytes is None:
        kv_bytes = _USUAL_KV_TOKENS * kv_values(model) * size
    widest = max(config.d_model, config.num_heads * config.head_size)
    activations = LONG_CHUNK * 4 * (model.moe.top_k * config.d_model + 6 * widest)
    return _RUNTIME_BYTES + kv_bytes + activations


def memory_for(expert_bytes: int, dense_bytes: int, working: int) -> float:
    """How much must be free for `room_for_experts` to give that."""
    return (expert_bytes + dense_bytes + working) / _USED_SHARE


def room_for_experts(free_bytes: float, dense_bytes: int, working: int) -> int:
    return int(_USED_SHARE * free_bytes) - dense_bytes - working
