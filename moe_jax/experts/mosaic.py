"""The `mosaic` backend: grouped products on a Hopper GPU, over assignments sorted by expert.

The kernels need whole tiles, so rows and widths are padded with zeros, which add nothing.
"""

import jax
import jax.numpy as jnp

from moe_jax.experts import grouped
from moe_jax.experts.params import Inputs
from moe_jax.experts.rows import sort_by_expert, take_rows
from moe_jax.kernels.gpu import hopper


def _padded(array: jax.Array) -> jax.Array:
    """Pads every axis but the first to whole tiles."""
    return jnp.pad(array, [(0, 0), *((0, -size % hopper.WIDTH_TILE) for size in array.shape[1:])])


class _SortedGroups:
    """R rows in expert order. An index past the end of what it indexes means "none".

    Attributes:
        tokens: [R] the token in each row.
        gates: [R, 1]
        row_of_slot: [T, K]
    """

    def __init__(self, rows: int, inputs: Inputs, experts: jax.Array) -> None:
        self._params = inputs.params
        slots, self._sizes = sort_by_expert(experts, inputs.params.shape[0], rows)
        slots = jnp.pad(slots, (0, -rows % hopper.ROW_TILE))
        numbers = jnp.arange(len(slots))
        self._is_real = (numbers < self._sizes.sum())[:, None]
        slots = jnp.where(self._is_real[:, 0], slots, experts.size)
        self._experts = jnp.searchsorted(jnp.cumsum(self._sizes), numbers, side="right")
        self.tokens = slots // experts.shape[1]
        self.gates = take_rows(inputs.gates.ravel(), slots)[:, None]
        row_of_slot = jnp.full(experts.size, len(slots)).at[slots].set(numbers, mode="drop")
        self.row_of_slot = row_of_slot.reshape(experts.shape)

    def _multiply(self, rows: jax.Array, matrix: str, transpose: bool) -> jax.Array:
        weights = self._params.arrays[matrix]
        width = weights.shape[1 if transpose else 2]
        result = hopper.product(_padded(rows), _padded(weights), self._sizes, transpose)
        # The kernel writes nothing in the rows past the last group.
        return jnp.where(self._is_real, result[:, :width], 0).astype(jnp.float32)

    def product(self, rows: jax.Array, matrix: str) -> jax.Array:
        return self._multiply(rows, matrix, transpose=True)

    def transposed_product(self, rows: jax.Array, matrix: str) -> jax.Array:
        return self._multiply(rows, matrix, transpose=False)

    def outer_product(self, left: jax.Array, right: jax.Array) -> jax.Array:
        result = hopper.outer_product(_padded(left), _padded(right), self._sizes)
        return result[:, : left.shape[1], : right.shape[1]]

    def bias(self, name: str) -> jax.Array:
        return take_rows(self._params.arrays[name], self._experts)

    def total(self, rows: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(rows, self._experts, len(self._sizes))

    def sum_by_token(self, rows: jax.Array) -> jax.Array:
        return take_rows(rows, self.row_of_slot).sum(1)


def forward(
    rows: int, inputs: Inputs, experts: jax.Array, save: bool
) -> tuple[jax.Array, list[jax.Array]]:
    groups = _SortedGroups(rows, inputs, experts)
    tokens = take_rows(inputs.x, groups.tokens)
    outputs, saved = grouped.forward(inputs.params.form, groups, tokens, groups.gates)
    return groups.sum_by_token(outputs).astype(inputs.x.dtype), saved


def backward(
    rows: int, inputs: Inputs, experts: jax.Array, saved: list[jax.Array], dy: jax.Array
) -> Inputs:
    groups = _SortedGroups(rows, inputs, experts)
    tokens = take_rows(inputs.x, groups.tokens)
    d_outputs = take_rows(dy, groups.tokens)
    own = grouped.backward(inputs.params.form, groups, tokens, groups.gates, saved, d_outputs)
    gradients = Inputs(
        inputs.params.replace(**own.weights),
        groups.sum_by_token(own.rows),
        take_rows(own.gates, groups.row_of_slot),
    )
    return jax.tree.map(lambda gradient, array: gradient.astype(array.dtype), gradients, inputs)
