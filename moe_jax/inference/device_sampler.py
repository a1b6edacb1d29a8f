"""Chooses a step's tokens on an accelerator, so that only they cross to the host, and no logits.

It follows the rules of `sampler.py`, but makes other draws from the same seed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.inference.sampler import Adjustments, Rows, inverse_temperature, min_p_gap, penalised

_PENALISED_AT_ONCE = 4096
_DIGIT_BITS = 4


class Rules(NamedTuple):
    """Each is [N], for the rows of the logits."""

    scale: np.ndarray  # 1 / temperature, or 0 to take the likeliest token.
    top_k: np.ndarray
    top_p: np.ndarray
    gap: np.ndarray  # How far below the largest logit min-p cuts.
    seed: np.ndarray  # [N, 2]


def _sort_keys(logits: jax.Array) -> jax.Array:
    """Unsigned integers in the same order as the logits."""
    bits = jnp.where(logits == 0, 0, logits).view(jnp.uint32)
    sign = jnp.uint32(1 << 31)
    return jnp.where(bits >= sign, ~bits, bits | sign)


def _is_within(keys: jax.Array, weights: jax.Array, wanted: jax.Array) -> jax.Array:
    """Whether the tokens that are likelier than each one weigh less than `wanted` together.

    It finds the lowest such key a digit at a time, which takes far less work than sorting.
    """
    cut = jnp.uint32(0)
    digits = jnp.arange(1, 1 << _DIGIT_BITS, dtype=jnp.uint32)
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        is_above = keys[None] >= (cut | digits << shift)[:, None]
        is_enough = jnp.where(is_above, weights[None], 0).sum(1) >= wanted
        cut |= is_enough.sum(dtype=jnp.uint32) << shift
    return keys >= cut


def _draw_one(logits: jax.Array, rules: Rules, has_cuts: bool) -> jax.Array:
    below = logits - logits.max()
    scaled = below * rules.scale
    if has_cuts:
        keys = _sort_keys(logits)
        in_top_k = _is_within(keys, jnp.ones_like(logits), jnp.asarray(rules.top_k))
        weights = jnp.where(in_top_k, jnp.exp(scaled), 0)
        in_top_p = _is_within(keys, weights, rules.top_p * weights.sum()) | (rules.top_p == 1)
        is_kept = in_top_k & (in_top_p | (below == 0))
        scaled = jnp.where(is_kept, scaled, -jnp.inf)
    key = jax.random.wrap_key_data(jnp.asarray(rules.seed), impl="threefry2x32")
    # The default noise is too coarse for the rare tokens of a large vocabulary.
    noise = jax.random.gumbel(key, logits.shape, mode="high")
    drawn = jnp.where(below >= rules.gap, scaled + noise, -jnp.inf)
    return jnp.where(rules.scale > 0, drawn, logits).argmax()


@functools.partial(jax.jit, static_argnames="has_cuts")
def draw(raw: jax.Array, adjusted: jax.Array, rules: Rules, has_cuts: bool) -> jax.Array:
    """[N] tokens from logits [N, V], or -1 where the model's own are not finite."""
    tokens = jax.vmap(functools.partial(_draw_one, has_cuts=has_cuts))(adjusted, rules)
    return jnp.where((raw < jnp.inf).all(1) & (raw > -jnp.inf).any(1), tokens, -1)


@functools.partial(jax.jit, donate_argnums=0)
def _penalise(logits: jax.Array, row: int, ids: jax.Array, *changes: jax.Array) -> jax.Array:
    return logits.at[row, ids].set(penalised(logits[row, ids], *changes), mode="drop")


@functools.partial(jax.jit, donate_argnums=0)
def _mask(logits: jax.Array, row: int, allowed: jax.Array) -> jax.Array:
    return logits.at[row].set(jnp.where(allowed, logits[row], -jnp.inf))


def _adjusted(logits: jax.Array, row: int, adjustments: Adjustments) -> jax.Array:
    """It consumes the logits."""
    ids, *changes, allowed = adjustments
    for start in range(0, len(ids), _PENALISED_AT_ONCE):  # In parts of one shape.
        part = slice(start, start + _PENALISED_AT_ONCE)
        padding = (0, _PENALISED_AT_ONCE - len(ids[part]))
        own_ids = np.pad(ids[part], padding, constant_values=logits.shape[1])
        logits = _penalise(logits, row, own_ids, *(np.pad(a[part], padding) for a in changes))
    return logits if allowed is None else _mask(logits, row, allowed)


def no_rules(rows: int) -> Rules:
    scale, top_k, top_p, gap = np.zeros((4, rows), np.float32)
    return Rules(scale, top_k, top_p, gap, np.zeros((rows, 2), np.uint32))


def draw_on_device(logits: jax.Array, rows: Rows) -> dict[int, int]:
    """As `draw_on_host`."""
    rules = no_rules(len(logits))
    changes_logits = any(len(own.ids) or own.allowed is not None for _, own in rows.values())
    adjusted = logits.copy() if changes_logits else logits
    has_cuts = False
    for row, (sampler, adjustments) in rows.items():
        adjusted = _adjusted(adjusted, row, adjustments)
        sampling = sampler.sampling
        if sampling.temperature:
            rules.scale[row] = inverse_temperature(sampling.temperature)
            rules.top_k[row] = min(sampling.top_k or logits.shape[1], logits.shape[1])
            rules.top_p[row] = sampling.top_p
            rules.gap[row] = min_p_gap(sampling)
            rules.seed[row] = sampler.rng.integers(1 << 32, size=2)
            has_cuts |= sampling.top_p < 1 or sampling.top_k > 0
    return dict(enumerate(draw(logits, adjusted, rules, has_cuts).tolist()))


def warm_up(logits: jax.Array) -> None:
    """Compiles all that logits of this shape may need."""
    one = np.ones(1, np.float32)
    allowed = np.ones(logits.shape[1], bool)
    adjusted = _adjusted(
        logits.copy(), 0, Adjustments(np.zeros(1, np.int32), one, one, one, allowed)
    )
    for has_cuts in (False, True):
        draw(logits, adjusted, no_rules(len(logits)), has_cuts)
