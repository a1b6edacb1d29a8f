"""Attention over a paged KV cache, for T tokens that may belong to different sequences."""

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax.kernels.backends import uses_cpu_inference_kernels, uses_hopper_attention
from moe_jax.kernels.precision import precision_for
from moe_jax.model.mixers.mixer import PAGE_SIZE, Places, State

_PAGES_PER_STEP = 8

_Sums = tuple[jax.Array, jax.Array, jax.Array]  # Of an online softmax: output, maximum and total.


def _attend_in_xla(q: jax.Array, state: State, places: Places, window: int) -> jax.Array:
    """Every query meets every page in use, a few at a time, and a mask keeps what is its own."""
    all_keys, all_values = state.paged
    count = len(all_keys)
    table = places.pages
    rows, columns = jnp.indices(table.shape)
    page = jnp.where(table < 0, count, table)
    # Several sequences may hold a page, which then has the same positions in all of them.
    holds = jnp.zeros((len(table), count), bool).at[rows, page].set(True, mode="drop")
    starts = jnp.zeros(count, int).at[page].set(columns * PAGE_SIZE, mode="drop")

    def step(index: jax.Array, sums: _Sums) -> _Sums:
        out, running_max, total = sums
        ids = index * _PAGES_PER_STEP + jnp.arange(_PAGES_PER_STEP)
        key_positions = starts[ids][:, None] + jnp.arange(PAGE_SIZE)[None]
        age = places.positions[:, None, None] - key_positions[None]
        is_held = holds.at[:, ids].get(mode="fill", fill_value=False)
        is_own = is_held[places.sequences] & (places.sequences[:, None] >= 0)
        seen = (is_own[..., None] & (age >= 0) & (age < window))[None, :, None]
        scores = jnp.einsum("htgd,phsd->htgps", q, all_keys[ids], preferred_element_type="f")
        # A weight of 0 must hide what is unwritten or another sequence's, so values are made
        # finite. A damaged one reaches the queries that see it through its score instead.
        is_finite = jnp.isfinite(all_values[ids])
        values = jnp.where(is_finite, all_values[ids], 0)
        is_sound = is_finite.all(-1).swapaxes(0, 1)[:, None, None]
        scores = jnp.where(seen, jnp.where(is_sound, scores, jnp.nan), -jnp.inf)
        new_max = jnp.maximum(running_max, scores.max((3, 4)))
        weights = jnp.exp(scores - new_max[..., None, None])
        rescale = jnp.exp(running_max - new_max)
        own = jnp.einsum(
            "htgps,phsd->htgd", weights.astype(q.dtype), values, preferred_element_type="f"
        )
        return out * rescale[..., None] + own, new_max, total * rescale + weights.sum((3, 4))

    running_max = jnp.full(q.shape[:-1], jnp.finfo(jnp.float32).min)
    start = jnp.zeros(q.shape, jnp.float32), running_max, jnp.zeros_like(running_max)
    out, _, total = lax.fori_loop(0, table.max() // _PAGES_PER_STEP + 1, step, start)
    return (out / jnp.where(total == 0, 1, total)[..., None]).astype(q.dtype)


def paged_attention(
    q: jax.Array, state: State, places: Places, window: int, backend: str
) -> jax.Array:
    """Attends with scaled queries [T, H, head] to the keys and values in `state`."""
    keys, values = state.paged
    tokens, _, size = q.shape
    grouped = q.reshape(tokens, keys.shape[1], -1, size).swapaxes(0, 1)
    tables = (places.sequences, places.positions, places.pages)
    # The kernels are imported on first use, since Numba and Pallas are slow to load.
    if uses_cpu_inference_kernels(backend, q.dtype):
        from moe_jax.kernels.cpu.paged import attend as on_cpu

        y = on_cpu(grouped, keys, values, tables, window)
    elif uses_hopper_attention(backend, q.dtype, size, grouped.shape[2]):
        from moe_jax.kernels.gpu.paged import attend as on_hopper

        y = on_hopper(grouped, keys, values, tables, window)
    else:
        with jax.default_matmul_precision(precision_for(q.dtype)):
            y = _attend_in_xla(grouped, state, places, window)
    return y.swapaxes(0, 1).reshape(q.shape)
