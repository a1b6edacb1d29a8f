"""A short causal convolution of each channel, with weights [channels, width]."""

import jax
import jax.numpy as jnp

from moe_jax.model.mixers.state import Runs


def _weighted(taps: list[jax.Array], weight: jax.Array) -> jax.Array:
    """The oldest tap comes first."""
    terms = [
        tap * jnp.broadcast_to(own, tap.shape) for tap, own in zip(taps, weight.T, strict=True)
    ]
    return sum(terms[1:], terms[0])


def convolve(x: jax.Array, weight: jax.Array, positions: jax.Array | None = None) -> jax.Array:
    """Whole sequences [B, S, channels]. With `positions` [B, S], no tap reaches before 0."""
    width = weight.shape[1]
    padded = jnp.pad(x, ((0, 0), (width - 1, 0), (0, 0)))
    taps = [padded[:, first : first + x.shape[1]] for first in range(width)]
    if positions is not None:
        lags = reversed(range(width))
        pairs = zip(taps, lags, strict=True)
        taps = [jnp.where(positions[..., None] >= lag, tap, 0) for tap, lag in pairs]
    return _weighted(taps, weight)


def convolve_step(
    x: jax.Array, weight: jax.Array, recent: jax.Array, runs: Runs
) -> tuple[jax.Array, jax.Array]:
    """Tokens [T, channels]. Takes and returns each run's last inputs [R, width - 1, channels]."""
    count, kept, channels = recent.shape
    inputs = jnp.concatenate([recent.reshape(-1, channels), x])
    tokens = jnp.arange(len(x))[:, None]
    own = runs.tokens(len(x)).argmax(1)[:, None]
    lags = jnp.arange(kept, -1, -1)[None]
    # [T, width] where each tap is among the inputs: in this step, or else before its run.
    since_first = tokens - jnp.asarray(runs.firsts)[own] - lags
    rows = jnp.where(since_first >= 0, count * kept + tokens - lags, (own + 1) * kept + since_first)
    y = _weighted([inputs[column] for column in rows.T], weight)
    return y, inputs[rows[runs.ends - 1, 1:]]
