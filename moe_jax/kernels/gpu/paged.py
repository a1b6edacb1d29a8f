"""Attention over a paged KV cache for Hopper GPUs, in bfloat16.

The queries that share a KV head are rows of one matrix, which is cut into tiles. A *segment* is the
tokens of one sequence within one tile. Each block of the kernel takes one segment and one KV head
through a share of that sequence's pages, with an online softmax (Dao, arXiv:2307.08691). The
shares are then joined, so that a few long sequences can still keep the whole GPU busy.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.kernels.gpu.device import Ref, only_on_cuda, processor_count, shared_matrices
from moe_jax.kernels.segments import Segments, find_segments
from moe_jax.trees import Array

_TILE_ROWS = 64
_MAX_SHARES = 16
_LOG2_E = math.log2(math.e)

_Sums = tuple[jax.Array, jax.Array, jax.Array]  # Of an online softmax: output, maximum and total.


class _Buffers(NamedTuple):
    queries: Ref  # And then the output.
    keys: Ref
    values: Ref
    weights: Ref
    has_queries: Ref  # These are barriers.
    has_keys: Ref
    has_values: Ref


def _by_row(values: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(values, like.shape, [0])


def _iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _product(left: Ref, right: Ref) -> jax.Array:
    def multiply(sums: Ref) -> jax.Array:
        plgpu.wgmma(sums, left, right)
        return sums[...]

    return pl.run_scoped(multiply, plgpu.ACC((_TILE_ROWS, right.shape[1]), jnp.float32))


def _clear_unwritten(values: Ref, written: jax.Array) -> None:
    """They may hold NaN, which a weight of 0 would not hide."""

    @pl.when(written < values.shape[0])
    def _() -> None:
        values[...] = jnp.where(_iota(values.shape, 0) < written, values[...], 0)


def _add_page(sums: _Sums, scores: jax.Array, buffers: _Buffers) -> _Sums:
    out, running_max, total = sums
    new_max = jnp.maximum(running_max, scores.max(1))
    weights = jnp.exp2(scores - _by_row(new_max, scores))
    rescale = jnp.exp2(running_max - new_max)
    buffers.weights[...] = weights.astype(buffers.weights.dtype)
    plgpu.commit_smem()
    out = out * _by_row(rescale, out) + _product(buffers.weights, buffers.values)
    return out, new_max, total * rescale + weights.sum(1)


def _kernel(
    window: int,
    group: int,
    table: Ref,
    pages: Ref,
    queries: Ref,
    keys: Ref,
    values: Ref,
    outputs: Ref,
    log_totals: Ref,
    *scratch: Ref,
) -> None:
    buffers = _Buffers(*scratch)
    place = tuple(map(lax.axis_index, ("segment", "head", "share")))
    number, head, share = place
    segment = Segments(*(table[field, number] for field in range(len(Segments._fields))))
    page_size, head_size = buffers.keys.shape
    shares = outputs.shape[2]
    oldest = lax.div(jnp.maximum(segment.first_position - window + 1, 0), jnp.int32(page_size))
    end = lax.div(segment.last_position + page_size, jnp.int32(page_size))
    first = oldest + share
    steps = lax.div(jnp.maximum(end - first + shares - 1, 0), jnp.int32(shares))

    def fetch(step: jax.Array | int, store: Ref, buffer: Ref, barrier: Ref) -> None:
        @pl.when(step < steps)
        def _() -> None:
            page = pages[segment.sequence, first + step * shares]
            plgpu.copy_gmem_to_smem(store.at[page, head], buffer, barrier)

    def attend(step: jax.Array, sums: _Sums) -> _Sums:
        start = (first + step * shares) * page_size
        plgpu.barrier_wait(buffers.has_keys)
        scores = _product(buffers.queries, buffers.keys.transpose((1, 0))) * _LOG2_E
        fetch(step + 1, keys, buffers.keys, buffers.has_keys)
        tokens = _iota(scores.shape, 0) >> (group.bit_length() - 1)
        age = tokens - _iota(scores.shape, 1) + (segment.tile_position - start)
        scores = jnp.where((age >= 0) & (age < window), scores, -jnp.inf)
        plgpu.barrier_wait(buffers.has_values)
        _clear_unwritten(buffers.values, segment.last_position + 1 - start)
        sums = _add_page(sums, scores, buffers)
        fetch(step + 1, values, buffers.values, buffers.has_values)
        return sums

    rows = pl.ds(segment.tile * _TILE_ROWS, _TILE_ROWS)
    plgpu.copy_gmem_to_smem(queries.at[head, rows], buffers.queries, buffers.has_queries)
    fetch(0, keys, buffers.keys, buffers.has_keys)
    fetch(0, values, buffers.values, buffers.has_values)
    plgpu.barrier_wait(buffers.has_queries)

    by_row = plgpu.Layout.WGMMA.reduce(1)
    empty = (
        plgpu.layout_cast(jnp.zeros((_TILE_ROWS, head_size), jnp.float32), plgpu.Layout.WGMMA),
        plgpu.layout_cast(jnp.full(_TILE_ROWS, -1e30, jnp.float32), by_row),
        plgpu.layout_cast(jnp.zeros(_TILE_ROWS, jnp.float32), by_row),
    )
    out, running_max, total = lax.fori_loop(0, steps, attend, empty)
    total = jnp.where(total == 0, 1.0, total)
    log_totals[place] = running_max / _LOG2_E + jnp.log(total)
    buffers.queries[...] = (out * _by_row(1 / total, out)).astype(outputs.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffers.queries, outputs.at[place])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _joined(outputs: tuple[jax.Array, ...], log_totals: tuple[jax.Array, ...]) -> jax.Array:
    """Share by share, which XLA makes one kernel of. A softmax and a sum would be three."""
    running_max = functools.reduce(jnp.maximum, log_totals)
    weights = [jnp.exp(log_total - running_max) for log_total in log_totals]
    terms = map(jnp.multiply, weights, outputs, strict=True)
    return functools.reduce(jnp.add, terms) / functools.reduce(jnp.add, weights)


def attend(
    q: jax.Array, keys: jax.Array, values: jax.Array, places: tuple[Array, ...], window: int
) -> tuple[jax.Array, jax.Array]:
    """Takes scaled queries [KV heads, T, group, head]. Returns the output in their shape, and the
    log of each softmax's denominator.

    `places` are each token's sequence or -1, each token's position, and each sequence's pages.
    """
    sequences, positions, pages = map(jnp.asarray, places)
    heads, tokens, given_group, head_size = q.shape
    group = pl.next_power_of_2(given_group)
    per_tile = _TILE_ROWS // group
    segments, own = find_segments(sequences, positions, len(pages), per_tile)
    count = len(segments.tile)
    shares = max(1, min(_MAX_SHARES, pages.shape[1], 2 * processor_count() // (count * heads)))
    grid = (count, heads, shares)
    page_size = keys.shape[2]
    buffers = _Buffers(
        queries=shared_matrices(_TILE_ROWS, head_size),
        keys=shared_matrices(page_size, head_size),
        values=shared_matrices(page_size, head_size),
        weights=shared_matrices(_TILE_ROWS, page_size),
        has_queries=plgpu.Barrier(),
        has_keys=plgpu.Barrier(),
        has_values=plgpu.Barrier(),
    )
    call = plgpu.kernel(
        functools.partial(_kernel, window, group),
        out_type=[
            jax.ShapeDtypeStruct((*grid, _TILE_ROWS, head_size), q.dtype),
            jax.ShapeDtypeStruct((*grid, _TILE_ROWS), jnp.float32),
        ],
        scratch_types=list(buffers),
        grid=grid,
        grid_names=("segment", "head", "share"),
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
    )
    padded = jnp.pad(q, ((0, 0), (0, -tokens % per_tile), (0, group - given_group), (0, 0)))
    table = only_on_cuda(jnp.stack(segments).astype(jnp.int32))
    outputs, log_totals = call(table, pages, padded.reshape(heads, -1, head_size), keys, values)

    def by_share(array: jax.Array) -> tuple[jax.Array, ...]:
        """Each [T, KV heads, group, ...]."""
        array = array.reshape(*grid, per_tile, group, -1)
        return jnp.unstack(array[own, :, :, jnp.arange(tokens) % per_tile, :given_group], axis=2)

    y = _joined(by_share(outputs), by_share(log_totals))
    y = jnp.where(sequences[:, None, None, None] >= 0, y, 0).astype(q.dtype)
    log_total = functools.reduce(jnp.logaddexp, by_share(log_totals))[..., 0]
    return y.swapaxes(0, 1), log_total.swapaxes(0, 1)
