"""The `mosaic` backend: grouped products on a Hopper GPU, over assignments sorted by expert.

The kernels need whole tiles, so rows and widths are padded with zeros, which add nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.experts.rows import sort_by_expert, swiglu_backward, take_rows
from moe_jax.kernels import hopper


class _Sorted(NamedTuple):
    """R rows in expert order. An index past the end of what it indexes means "none"."""

    sizes: jax.Array  # [E]
    real: jax.Array  # [R, 1] whether the row is in any group
    tokens: jax.Array  # [R]
    scale: jax.Array  # [R, 1] the row's gate
    rows: jax.Array  # [T, K] the row of each slot


def _sort(rows: int, inputs: Inputs, experts: jax.Array) -> _Sorted:
    slots, sizes = sort_by_expert(experts, len(inputs.params.gate), rows)
    slots = jnp.pad(slots, (0, -rows % hopper.ROW_TILE))
    row = jnp.arange(len(slots))
    real = row < sizes.sum()
    slots = jnp.where(real, slots, experts.size)
    rows_by_slot = jnp.full(experts.size, len(slots)).at[slots].set(row, mode="drop")
    scale = take_rows(inputs.gates.ravel(), slots)[:, None]
    tokens = slots // experts.shape[1]
    return _Sorted(sizes, real[:, None], tokens, scale, rows_by_slot.reshape(experts.shape))


def _padded(array: jax.Array) -> jax.Array:
    """Pads every axis but the first to whole tiles."""
    return jnp.pad(array, [(0, 0), *((0, -size % hopper.WIDTH_TILE) for size in array.shape[1:])])


def _weights(params: ExpertParams) -> tuple[jax.Array, jax.Array]:
    """Gate and up as one matrix, so that one product reads the tokens once; and down."""
    gate, up, down = map(_padded, params)
    return jnp.concatenate([gate, up], axis=1), down


def _sum_by_token(values: jax.Array, order: _Sorted, like: jax.Array) -> jax.Array:
    total = take_rows(values[:, : like.shape[1]], order.rows).sum(1, dtype=jnp.float32)
    return total.astype(like.dtype)


def _halves(saved: jax.Array, order: _Sorted) -> list[jax.Array]:
    """The gate and up pre-activations in float32, with 0 in the rows that no kernel wrote."""
    return jnp.split(jnp.where(order.real, saved, 0).astype(jnp.float32), 2, axis=1)


def forward(
    rows: int, inputs: Inputs, experts: jax.Array, save: bool
) -> tuple[jax.Array, jax.Array]:
    x, order, (w_in, w_down) = inputs.x, _sort(rows, inputs, experts), _weights(inputs.params)
    saved = hopper.product(take_rows(_padded(x), order.tokens), w_in, order.sizes, transpose=True)
    gate, up = _halves(saved, order)
    hidden = (order.scale * jax.nn.silu(gate) * up).astype(x.dtype)
    return _sum_by_token(
        hopper.product(hidden, w_down, order.sizes, transpose=True), order, x
    ), saved


def backward(
    rows: int, inputs: Inputs, experts: jax.Array, saved: jax.Array, dy: jax.Array
) -> Inputs:
    x, order, (w_in, w_down) = inputs.x, _sort(rows, inputs, experts), _weights(inputs.params)
    tokens, d_tokens = (take_rows(_padded(array), order.tokens) for array in (x, dy))

    d_hidden = jnp.where(
        order.real, hopper.product(d_tokens, w_down, order.sizes, transpose=False), 0
    )
    gate, up = _halves(saved, order)
    hidden, d_gate, d_up, d_scale = swiglu_backward(gate, up, order.scale, d_hidden, x.dtype)
    d_saved = jnp.concatenate([d_gate, d_up], axis=1)
    dx = _sum_by_token(hopper.product(d_saved, w_in, order.sizes, transpose=False), order, x)

    d_in = hopper.outer_product(d_saved, tokens, order.sizes)
    padded = *jnp.split(d_in, 2, axis=1), hopper.outer_product(d_tokens, hidden, order.sizes)
    d_params = (
        d[:, : w.shape[1], : w.shape[2]] for d, w in zip(padded, inputs.params, strict=True)
    )
    return Inputs(ExpertParams(*d_params), dx, take_rows(d_scale, order.rows))
