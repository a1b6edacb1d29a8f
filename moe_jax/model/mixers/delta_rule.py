"""The gated delta rule (Yang et al., arXiv:2412.06464). For each head and token:

    S ← α·S,   S ← S + β·k·(v - Sᵀ·k)ᵀ,   y = Sᵀ·q

Plain JAX takes a chunk of tokens at a time, by solving one triangular system for all their updates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax.kernels.backends import uses_cpu_inference_kernels
from moe_jax.model.mixers.state import Runs, read_slots, write_slots

CHUNK = 64


class Tokens(NamedTuple):
    """In float32. The leading axis is that of the tokens."""

    queries: jax.Array  # [T, H, key size]
    keys: jax.Array  # [T, H, key size]
    values: jax.Array  # [T, H, value size]
    log_decays: jax.Array  # [T, H] log α
    strengths: jax.Array  # [T, H] β


def _chunk(states: jax.Array, chunk: tuple[Tokens, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Takes R sequences' states [R, H, key, value] through C tokens, which [C, R] assigns."""
    (q, k, v, log_decays, strengths), is_own = chunk
    owners = is_own.astype(jnp.float32)
    follows = jnp.tril(owners @ owners.T)  # [C, C] whether a token is or comes after another.
    since_start = follows @ log_decays  # [C, H]
    # Each gap is summed by itself. A difference of two long sums would lose its precision.
    is_later = jnp.tril(follows, -1)
    gaps = jnp.einsum("tu,uh,us->hts", follows, log_decays, is_later)
    decays = jnp.exp(gaps) * follows[None]
    to_end = jnp.exp(is_later.T @ log_decays)

    def recalled(probes: jax.Array) -> jax.Array:
        """What the states before this chunk give for [C, H, key]."""
        faded = probes * jnp.exp(since_start)[..., None]
        by_state = jnp.einsum("thk,rhkv->trhv", faded, states)
        return jnp.sum(by_state, 1, where=is_own[..., None, None])

    overlaps = jnp.einsum("thk,shk->hts", k * strengths[..., None], k) * decays
    errors = (v - recalled(k)) * strengths[..., None]
    updates = lax.linalg.triangular_solve(
        overlaps, errors.swapaxes(0, 1), left_side=True, lower=True, unit_diagonal=True
    )
    scores = jnp.einsum("thk,shk->hts", q, k) * decays
    y = recalled(q) + jnp.einsum("hts,hsv->thv", scores, updates)
    added = jnp.einsum("tr,thk,htv->rhkv", owners, k * to_end[..., None], updates)
    return states * jnp.exp(owners.T @ log_decays)[..., None, None] + added, y


def _in_chunks(states: jax.Array, tokens: Tokens, is_own: jax.Array) -> tuple[jax.Array, jax.Array]:
    count = len(is_own)
    size = min(CHUNK, count)

    def chunked(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, -count % size)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, size, *array.shape[1:])

    with jax.default_matmul_precision("highest"):  # Errors would add up along the sequence.
        states, y = lax.scan(
            jax.checkpoint(_chunk), states, jax.tree.map(chunked, (tokens, is_own))
        )
    return states, lax.collapse(y, 0, 2)[:count]


def over_sequence(tokens: Tokens) -> jax.Array:
    """The outputs [S, H, value size] of one whole sequence."""
    length, heads, key_size = tokens.keys.shape
    states = jnp.zeros((1, heads, key_size, tokens.values.shape[-1]), jnp.float32)
    return _in_chunks(states, tokens, jnp.ones((length, 1), bool))[1]


def _only_where(is_kept: jax.Array, array: jax.Array, other: float) -> jax.Array:
    """By the first axis."""
    return jnp.where(jnp.expand_dims(is_kept, range(1, array.ndim)), array, other)


def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).reshape(len(array), -1).all(1)


def _over_step_in_xla(tokens: Tokens, store: jax.Array, runs: Runs) -> tuple[jax.Array, jax.Array]:
    """Runs meet in one product, where a NaN of one would reach the others. So it is kept out."""
    is_finite = jnp.stack(list(map(_is_finite, tokens))).all(0)
    is_own = runs.tokens(len(is_finite))
    states = read_slots(store, runs)
    is_finite_run = _is_finite(states) & jnp.all(is_finite[:, None] | ~is_own, 0)
    finite_tokens = jax.tree.map(lambda own: _only_where(is_finite, own, 0), tokens)
    states, y = _in_chunks(_only_where(is_finite_run, states, 0), finite_tokens, is_own)
    y = _only_where(jnp.all(is_finite_run[None] | ~is_own, 1), y, jnp.nan)
    return y, write_slots(store, runs, _only_where(is_finite_run, states, jnp.nan))


def over_step(
    tokens: Tokens, store: jax.Array, runs: Runs, backend: str
) -> tuple[jax.Array, jax.Array]:
    """The outputs of one of the engine's steps, and the `store` of states after it."""
    if not uses_cpu_inference_kernels(backend, jnp.float32):
        return _over_step_in_xla(tokens, store, runs)
    from moe_jax.kernels.cpu.delta_rule import extend  # Numba is slow to import.

    return extend(tuple(tokens), store, tuple(runs))
