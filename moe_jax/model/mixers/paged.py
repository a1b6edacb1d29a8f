"""Attention over a paged KV cache, for T tokens that may belong to different sequences."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from moe_jax.kernels.backends import (
    needs_static_attention,
    target_platform,
    uses_cpu_inference_kernels,
    uses_hopper_attention,
)
from moe_jax.kernels.products import precision_for
from moe_jax.kernels.segments import find_segments
from moe_jax.model.mixers.state import PAGE_SIZE, Places, State
from moe_jax.parallel.sharding import current_mesh, head_axes

_STEP_SCORES = 1 << 25  # How many one step of the loop may hold, if its length is static.
_STEP_PAGES = 4  # Otherwise.

_Sums = tuple[jax.Array, jax.Array, jax.Array]  # Of an online softmax: output, maximum and total.
# The output [H, T, G, head], and the log of each softmax's denominator [H, T, G].
_Attended = tuple[jax.Array, jax.Array]


def _scores(q: jax.Array, keys: jax.Array) -> jax.Array:
    """[N, H, t, G, head] and [N, P, H, S, head] -> [N, H, t, G, P, S]"""
    if q.shape[2] > 1 or target_platform() != "gpu":
        return jnp.einsum("nhtgd,nphsd->nhtgps", q, keys, preferred_element_type="f")
    # XLA fuses a sum with the lookup of the pages, where a product would first copy them.
    by_head = keys.swapaxes(1, 2)[:, :, None, None].astype(jnp.float32)
    return jnp.sum(q[..., None, None, :].astype(jnp.float32) * by_head, axis=-1)


def _weighted(weights: jax.Array, values: jax.Array) -> jax.Array:
    """[N, H, t, G, P, S] and [N, P, H, S, head] -> [N, H, t, G, head]"""
    if weights.shape[2] > 1 or target_platform() != "gpu":
        weights = weights.astype(values.dtype)
        return jnp.einsum("nhtgps,nphsd->nhtgd", weights, values, preferred_element_type="f")
    by_head = values.swapaxes(1, 2)[:, :, None, None].astype(jnp.float32)
    return jnp.sum(weights[..., None] * by_head, axis=(4, 5))


def _attend_in_xla(
    q: jax.Array, stores: tuple[jax.Array, ...], places: Places, window: int, is_static: bool
) -> _Attended:
    """Takes queries [H, T, G, head]. Each segment meets only its own pages within the window."""
    heads, tokens, group, size = q.shape
    sequences, positions, table = map(jnp.asarray, places[:3])
    per_tile = -(-tokens // len(table))  # So there are under two segments for each sequence.
    segments, own = find_segments(sequences, positions, len(table), per_tile)
    padded = jnp.pad(q, ((0, 0), (0, -tokens % per_tile), (0, 0), (0, 0)))
    queries = padded.reshape(heads, -1, per_tile, group, size).swapaxes(0, 1)[segments.tile]
    query_positions = segments.tile_position[:, None] + jnp.arange(per_tile)[None]
    oldest = jnp.maximum(segments.first_position - window + 1, 0) // PAGE_SIZE
    most_pages = min(table.shape[1], (window + per_tile - 2) // PAGE_SIZE + 2)
    fitting = _STEP_SCORES // (queries.size // size * PAGE_SIZE) if is_static else _STEP_PAGES
    steps = -(-most_pages // max(1, fitting))
    per_step = -(-most_pages // steps)

    def step(index: jax.Array, sums: _Sums) -> _Sums:
        out, running_max, total = sums
        columns = oldest[:, None] + index * per_step + jnp.arange(per_step)[None]
        # Past its end a segment reads page 0, which the device's cache then has.
        is_live = columns * PAGE_SIZE <= segments.last_position[:, None]
        pages = jnp.where(is_live, table[segments.sequence[:, None], columns], 0)
        keys, values = (store.at[pages].get(mode="promise_in_bounds") for store in stores)
        key_positions = columns[..., None] * PAGE_SIZE + jnp.arange(PAGE_SIZE)[None, None]
        is_written = key_positions <= segments.last_position[:, None, None]
        age = query_positions[:, :, None, None] - key_positions[:, None]
        is_seen = ((age >= 0) & (age < window))[:, None, :, None]
        scores = jnp.where(is_seen, _scores(queries, keys), -jnp.inf)
        new_max = jnp.maximum(running_max, scores.max((4, 5)))
        weights = jnp.exp(scores - new_max[..., None, None])
        rescale = jnp.exp(running_max - new_max)
        # What is unwritten may be NaN, which a weight of 0 would not hide.
        added = _weighted(weights, jnp.where(is_written[:, :, None, :, None], values, 0))
        return out * rescale[..., None] + added, new_max, total * rescale + weights.sum((4, 5))

    running_max = jnp.full(queries.shape[:-1], jnp.finfo(jnp.float32).min)
    start = jnp.zeros(queries.shape, jnp.float32), running_max, jnp.zeros_like(running_max)
    live_steps = (segments.last_position // PAGE_SIZE - oldest).max() // per_step + 1
    out, running_max, total = lax.fori_loop(0, steps if is_static else live_steps, step, start)
    by_token = own, slice(None), jnp.arange(tokens) % per_tile
    y = jnp.where(sequences[:, None, None, None] >= 0, (out / total[..., None])[by_token], 0)
    log_totals = (running_max + jnp.log(total))[by_token]
    return y.astype(q.dtype).swapaxes(0, 1), log_totals.swapaxes(0, 1)


def _on_one_device(
    q: jax.Array,
    stores: tuple[jax.Array, ...],
    places: Places,
    sinks: jax.Array | None,
    window: int,
    backend: str,
) -> jax.Array:
    keys, values = stores
    tokens, _, size = q.shape
    grouped = q.reshape(tokens, keys.shape[1], -1, size).swapaxes(0, 1)
    tables = (places.sequences, places.positions, places.pages)
    # The kernels are imported on first use, since Numba and Pallas are slow to load.
    if uses_cpu_inference_kernels(backend, q.dtype):
        from moe_jax.kernels.cpu.paged import attend as on_cpu

        y, log_totals = on_cpu(grouped, keys, values, tables, window)
    elif uses_hopper_attention(backend, q.dtype, size, grouped.shape[2]):
        from moe_jax.kernels.gpu.paged import attend as on_hopper

        y, log_totals = on_hopper(grouped, keys, values, tables, window)
    else:
        is_static = needs_static_attention(backend, q.dtype, size, grouped.shape[2])
        with jax.default_matmul_precision(precision_for(q.dtype)):
            y, log_totals = _attend_in_xla(grouped, stores, places, window, is_static)
    if sinks is not None:
        kept = jax.nn.sigmoid(log_totals - sinks.reshape(len(y), 1, -1))
        y = (y * jnp.where(places.sequences[None, :, None] >= 0, kept, 0)[..., None]).astype(
            y.dtype
        )
    return y.swapaxes(0, 1).reshape(q.shape)


def paged_attention(
    q: jax.Array,
    state: State,
    places: Places,
    window: int,
    backend: str,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Attends with scaled queries [T, H, head] to the keys and values in `state`.

    `sinks` [H] are one more logit in each head's softmax, whose value is zero.
    """
    attend = functools.partial(_on_one_device, window=window, backend=backend)
    mesh = current_mesh()
    if mesh is None:
        return attend(q, state.paged, places, sinks)
    by_head = head_axes(mesh, state.paged[0].shape[1])
    specs = (by_head, by_head, PartitionSpec(), PartitionSpec(by_head[1]))
    on_each_device = jax.shard_map(attend, in_specs=specs, out_specs=by_head, check_vma=False)
    return on_each_device(q, state.paged, places, sinks)
