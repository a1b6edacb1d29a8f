"""How much memory `--expert_memory=auto` gives to experts."""

import jax.numpy as jnp

from moe_jax.model import Transformer
from moe_jax.model.counts import expert_bytes, kv_values

LONG_CHUNK = 4096  # Behind a cache a step takes so many tokens, since it reads most experts once.

_USUAL_KV_TOKENS = 4096
_RUNTIME_BYTES = 500 * 10**6  # What compiling and the tokenizer add to a process.
_USED_SHARE = 0.95
_ALIGNMENT_BYTES = 3 * 8192


def working_bytes(model: Transformer, kv_bytes: int | None = None) -> int:
    """An estimate of what inference needs beside weights. `kv_bytes` is the KV cache's limit."""
    config = model.config
    size = jnp.dtype(config.dtype).itemsize
    if kv_bytes is None:
        kv_bytes = _USUAL_KV_TOKENS * kv_values(model) * size
    widest = max(config.d_model, config.num_heads * config.head_size)
    activations = LONG_CHUNK * 4 * (model.moe.top_k * config.d_model + 6 * widest)
    return _RUNTIME_BYTES + kv_bytes + activations


def room_for_experts(free_bytes: float, dense_bytes: int, working: int) -> int:
    return int(_USED_SHARE * free_bytes) - dense_bytes - working


def least_budget(model: Transformer) -> float:
    """A prompt needs all of a layer's experts at once, each with room to align it."""
    return model.moe.num_experts * (expert_bytes(model) + _ALIGNMENT_BYTES)
