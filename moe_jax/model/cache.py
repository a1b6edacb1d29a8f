"""Attention over a paged KV cache, for T tokens that may belong to different sequences.

All sequences share P pages, so no shape depends on a sequence's length.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax.config import ModelConfig
from moe_jax.experts.apply import choose_backend
from moe_jax.parallel.sharding import current_mesh

PAGE_SIZE = 128
_PAGES_PER_STEP = 8


class Places(NamedTuple):
    """Where tokens stand. Those of one sequence are next to each other, and in order."""

    sequences: Any  # [T] each token's row of `pages`, or -1 for padding
    positions: Any  # [T]
    pages: Any  # [N, P] each sequence's pages in order, then -1


class LayerCache(NamedTuple):
    """Only what has been written may be read, so a page costs no host memory until it is used."""

    keys: jax.Array  # [P, key heads, PAGE_SIZE, head]
    values: jax.Array


def kv_values(config: ModelConfig) -> int:
    """How many values the cache holds for one token."""
    return 2 * config.num_layers * config.kv_heads * config.head_size


def _on_host(backend: str, dtype: Any) -> bool:
    return (
        jnp.dtype(dtype) == jnp.float32
        and choose_backend(backend, dtype) == "cpu"
        and not current_mesh()
    )


def empty_cache(config: ModelConfig, backend: str, pages: int) -> LayerCache:
    shape = pages, config.kv_heads, PAGE_SIZE, config.head_size
    if not _on_host(backend, config.dtype):
        return LayerCache(*(lax.empty(shape, config.dtype) for _ in range(2)))
    from moe_jax.kernels.host import untouched  # Numba is slow to import.

    return LayerCache(*untouched(*[jax.ShapeDtypeStruct(shape, jnp.float32)] * 2))


def _write(store: jax.Array, new: jax.Array, places: Places) -> jax.Array:
    count, heads, _, size = store.shape
    page = places.pages[places.sequences, places.positions // PAGE_SIZE]
    page = jnp.where(places.sequences < 0, count, page)[:, None]
    rows = (page * heads + jnp.arange(heads)[None]) * PAGE_SIZE + places.positions[
        :, None
    ] % PAGE_SIZE
    # By the first axis alone, since XLA would transpose the whole cache for any other.
    return store.reshape(-1, size).at[rows].set(new, mode="drop").reshape(store.shape)


def _attend_in_xla(q: jax.Array, cache: LayerCache, places: Places, window: int) -> jax.Array:
    """Every query meets every page in use, a few at a time, and a mask keeps what is its own."""
    count, table = len(cache.keys), places.pages
    rows, columns = jnp.indices(table.shape)
    page = jnp.where(table < 0, count, table)
    owners = jnp.full(count, -2).at[page].set(rows, mode="drop")
    starts = jnp.zeros(count, int).at[page].set(columns * PAGE_SIZE, mode="drop")

    def step(index: jax.Array, sums: tuple) -> tuple:
        out, top, total = sums
        ids = index * _PAGES_PER_STEP + jnp.arange(_PAGES_PER_STEP)
        key_positions = starts[ids][:, None] + jnp.arange(PAGE_SIZE)[None]
        age = places.positions[:, None, None] - key_positions[None]
        is_own = places.sequences[:, None] == owners.at[ids].get(mode="fill", fill_value=-2)[None]
        seen = (is_own[..., None] & (age >= 0) & (age < window))[None, :, None]
        scores = jnp.einsum("htgd,phsd->htgps", q, cache.keys[ids], preferred_element_type="f")
        # A weight of 0 must hide what is unwritten or another sequence's, so values are made
        # finite. A damaged one reaches the queries that see it through its score instead.
        is_finite = jnp.isfinite(cache.values[ids])
        values = jnp.where(is_finite, cache.values[ids], 0)
        is_sound = is_finite.all(-1).swapaxes(0, 1)[:, None, None]
        scores = jnp.where(seen, jnp.where(is_sound, scores, jnp.nan), -jnp.inf)
        new_top = jnp.maximum(top, scores.max((3, 4)))
        weights, fade = jnp.exp(scores - new_top[..., None, None]), jnp.exp(top - new_top)
        own = jnp.einsum(
            "htgps,phsd->htgd", weights.astype(q.dtype), values, preferred_element_type="f"
        )
        return out * fade[..., None] + own, new_top, total * fade + weights.sum((3, 4))

    top = jnp.full(q.shape[:-1], jnp.finfo(jnp.float32).min)
    start = jnp.zeros(q.shape, jnp.float32), top, jnp.zeros_like(top)
    out, _, total = lax.fori_loop(0, table.max() // _PAGES_PER_STEP + 1, step, start)
    return (out / jnp.where(total == 0, 1, total)[..., None]).astype(q.dtype)


def cached_attention(
    heads: tuple[jax.Array, jax.Array, jax.Array], cache: LayerCache, places: Places,
    scale: float, window: int, backend: str,
) -> tuple[jax.Array, LayerCache]:  # fmt: skip
    """Adds k and v of `heads` [1, T, H, head] to the cache, and attends to it with q."""
    q, k, v = (array[0] for array in heads)
    cache = LayerCache(_write(cache.keys, k, places), _write(cache.values, v, places))
    grouped = (q * scale).reshape(*k.shape[:2], -1, k.shape[2]).swapaxes(0, 1)
    if _on_host(backend, q.dtype):
        from moe_jax.kernels import paged  # Numba is slow to import.

        y = paged.attend(grouped, *cache, places, window)
    else:
        y = _attend_in_xla(grouped, cache, places, window)
    return y.swapaxes(0, 1).reshape(heads[0].shape), cache
