"""Rotary positions (Su et al., arXiv:2104.09864), and the ways of stretching them."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.config import ModelConfig

Rotation = tuple[jax.Array, jax.Array]  # cos and sin, [1, S, 1, head / 2]


def _stretched_share(config: ModelConfig, plain: np.ndarray) -> np.ndarray | float:
    """How far each frequency moves from its plain value to 1 / factor of it."""
    scaling, size = config.rope_scaling, config.head_size
    if scaling.kind == "linear":
        return 1.0
    assert scaling.original_positions
    if scaling.kind == "llama3":  # By how often a pair turns within the original context.
        turns = scaling.original_positions * plain / (2 * math.pi)
        return np.clip(
            (scaling.fast_turns - turns) / (scaling.fast_turns - scaling.slow_turns), 0, 1
        )

    # YaRN (Peng et al., arXiv:2309.00071) ramps between the pairs that turn that often.
    low, high = (
        size / 2 * math.log(scaling.original_positions / (2 * math.pi * turns), config.rope_theta)
        for turns in (scaling.fast_turns, scaling.slow_turns)
    )
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    return np.clip((np.arange(size // 2) - low) / (high - low or 1e-3), 0, 1)


def rotary_frequencies(config: ModelConfig, length: int = 0) -> np.ndarray:
    """[head / 2] radians per position. Only dynamic scaling depends on a sequence's `length`."""
    scaling, size, theta = config.rope_scaling, config.head_size, config.rope_theta
    if scaling.kind == "dynamic":
        assert scaling.original_positions
        excess = max(0, length / scaling.original_positions - 1)
        theta *= (1 + scaling.factor * excess) ** (size / (size - 2))
    frequencies = theta ** -(np.arange(0, size, 2) / size)
    if scaling.kind not in ("none", "dynamic"):
        frequencies *= 1 - _stretched_share(config, frequencies) * (1 - 1 / scaling.factor)
    return frequencies.astype(np.float32)


def rotation(config: ModelConfig, positions: jax.Array, length: int = 0) -> Rotation:
    """The rotation of each of `positions` [S]."""
    angles = positions.astype(jnp.float32)[:, None] * rotary_frequencies(config, length)[None]
    cos, sin = (
        f(angles)[None, :, None] * config.rope_scaling.amplitude for f in (jnp.cos, jnp.sin)
    )
    return jax.lax.optimization_barrier((cos, sin))  # Or each head would compute them again.


def rotate(x: jax.Array, by: Rotation) -> jax.Array:
    """Rotates x [B, S, H, head], pairing each value with the one half a head away."""
    (a, b), (cos, sin) = jnp.split(x, 2, axis=-1), by
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
