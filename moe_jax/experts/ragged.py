"""The `xla` backend on a TPU, whose compiler has a grouped product of its own: `lax.ragged_dot`."""

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax.experts import grouped
from moe_jax.experts.params import Inputs
from moe_jax.experts.rows import sort_by_expert, take_rows
from moe_jax.kernels.products import precision_for


def _dimensions(left: int, right: int, group_axes: list[int]) -> lax.RaggedDotDimensionNumbers:
    """Sums those axes of the two operands. The left one's rows are what is grouped."""
    return lax.RaggedDotDimensionNumbers((([left], [right]), ([], [])), [0], group_axes)


class _SortedGroups:
    """R rows in expert order. Those of skipped slots come last, and belong to no token."""

    def __init__(self, rows: int, inputs: Inputs, experts: jax.Array) -> None:
        self._params = inputs.params
        self._tokens_shape = inputs.x.shape
        order, self._sizes = sort_by_expert(experts, inputs.params.shape[0], rows)
        self._is_real = jnp.arange(len(order)) < self._sizes.sum()
        self.slots = jnp.where(self._is_real, order, experts.size)
        self.tokens = self.slots // experts.shape[1]
        self.gates = take_rows(inputs.gates.ravel(), self.slots)[:, None]
        self._experts = jnp.where(self._is_real, experts.ravel()[order], len(self._sizes))

    def _dot(
        self, left: jax.Array, right: jax.Array, dimensions: lax.RaggedDotDimensionNumbers
    ) -> jax.Array:
        wide = jnp.promote_types(left.dtype, jnp.float32)
        return lax.ragged_dot_general(
            left, right, self._sizes, dimensions, precision_for(left.dtype), wide
        )

    def _through(self, rows: jax.Array, matrix: str, summed_axis: int) -> jax.Array:
        weights = self._params.arrays[matrix].astype(rows.dtype)
        y = self._dot(rows, weights, _dimensions(1, summed_axis, [0]))
        return jnp.where(self._is_real[:, None], y, 0)  # Rows of no group may hold anything.

    def product(self, rows: jax.Array, matrix: str) -> jax.Array:
        return self._through(rows, matrix, 2)

    def transposed_products(self, rows: dict[str, jax.Array]) -> jax.Array:
        first, *others = (self._through(own, matrix, 1) for matrix, own in rows.items())
        return sum(others, first)

    def outer_product(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return self._dot(left, right, _dimensions(0, 0, []))

    def bias(self, name: str) -> jax.Array:
        return take_rows(self._params.arrays[name], self._experts)

    def total(self, rows: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(rows, self._experts, len(self._sizes))

    def sum_by_token(self, rows: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(rows, self.tokens, self._tokens_shape[0])


def forward(
    rows: int, inputs: Inputs, experts: jax.Array, save: bool
) -> tuple[jax.Array, list[jax.Array]]:
    groups = _SortedGroups(rows, inputs, experts)
    tokens = take_rows(inputs.x, groups.tokens)
    outputs, saved = grouped.forward(inputs.params.form, groups, tokens, groups.gates)
    return groups.sum_by_token(outputs).astype(inputs.x.dtype), saved if save else []


def backward(
    rows: int, inputs: Inputs, experts: jax.Array, saved: list[jax.Array], dy: jax.Array
) -> Inputs:
    groups = _SortedGroups(rows, inputs, experts)
    tokens = take_rows(inputs.x, groups.tokens)
    d_outputs = take_rows(dy, groups.tokens)
    own = grouped.backward(inputs.params.form, groups, tokens, groups.gates, saved, d_outputs)
    d_gates = jax.ops.segment_sum(own.gates, groups.slots, experts.size).reshape(experts.shape)
    gradients = Inputs(inputs.params.replace(**own.weights), groups.sum_by_token(own.rows), d_gates)
    return jax.tree.map(lambda gradient, array: gradient.astype(array.dtype), gradients, inputs)
