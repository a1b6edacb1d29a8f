"""The `mosaic` backend: grouped products on a Hopper GPU, over assignments sorted by expert.

The kernels need whole tiles, so each expert's rows and all widths are padded with zeros.
"""

import jax
import jax.numpy as jnp

from moe_jax.experts import few, grouped
from moe_jax.experts.forms import OUTPUT, fused_gate
from moe_jax.experts.params import Inputs
from moe_jax.experts.rows import sort_by_expert, take_rows
from moe_jax.kernels.gpu import hopper


def _padded(array: jax.Array) -> jax.Array:
    """Pads every axis but the first to a width that the kernels take."""
    missing = (max(hopper.MIN_WIDTH - size, -size % hopper.WIDTH_TILE) for size in array.shape[1:])
    return jnp.pad(array, [(0, 0), *((0, count) for count in missing)])


class _SortedGroups:
    """R rows in expert order. An index past the end of what it indexes means "none".

    Attributes:
        tokens: [R] the token in each row.
        gates: [R, 1]
        row_of_slot: [T, K]
    """

    def __init__(self, rows: int, inputs: Inputs, experts: jax.Array) -> None:
        self._params = inputs.params
        self._count = inputs.params.shape[0]
        order, sizes = sort_by_expert(experts, self._count, rows)
        tile_ends = jnp.cumsum(-(-sizes // hopper.ROW_TILE))
        busy = min(self._count, rows)
        numbers = jnp.arange(busy + (rows - busy) // hopper.ROW_TILE)  # Enough for any load.
        owners = jnp.searchsorted(tile_ends, numbers, side="right", method="compare_all")
        self._tiles = hopper.RowTiles(jnp.pad(tile_ends, (1, 0)), owners)
        self._experts = jnp.repeat(owners, hopper.ROW_TILE)

        row_numbers = jnp.arange(len(self._experts))
        ranks = row_numbers - self._tiles.starts[self._experts] * hopper.ROW_TILE
        places = (jnp.cumsum(sizes) - sizes)[self._experts] + ranks
        slots = jnp.where(ranks < take_rows(sizes, self._experts), order[places], experts.size)
        self.tokens = slots // experts.shape[1]
        self.gates = take_rows(inputs.gates.ravel(), slots)[:, None]
        row_of_slot = jnp.full(experts.size, len(slots)).at[slots].set(row_numbers, mode="drop")
        self.row_of_slot = row_of_slot.reshape(experts.shape)

    def finished_products(
        self, rows: jax.Array, names: tuple[str, ...], finish: hopper.Finish
    ) -> list[jax.Array]:
        matrices = [self._params.arrays[name] for name in names]
        results = hopper.products(_padded(rows), list(map(_padded, matrices)), self._tiles, finish)
        return [result[:, : matrices[0].shape[1]] for result in results]

    def product(self, rows: jax.Array, matrix: str) -> jax.Array:
        return self.finished_products(rows, (matrix,), lambda y: [y])[0].astype(jnp.float32)

    def transposed_products(self, rows: dict[str, jax.Array]) -> jax.Array:
        matrices = [self._params.arrays[name] for name in rows]
        result = hopper.transposed_products(
            list(map(_padded, rows.values())), list(map(_padded, matrices)), self._tiles
        )
        return result[:, : matrices[0].shape[2]].astype(jnp.float32)

    def outer_product(self, left: jax.Array, right: jax.Array) -> jax.Array:
        result = hopper.outer_product(_padded(left), _padded(right), self._tiles)
        return result[:, : left.shape[1], : right.shape[1]]

    def bias(self, name: str) -> jax.Array:
        return take_rows(self._params.arrays[name], self._experts)

    def total(self, rows: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(rows, self._experts, self._count)

    def sum_by_token(self, rows: jax.Array, gates: jax.Array | None = None) -> jax.Array:
        # A term for each choice makes one pass over memory, where a reduction would make two.
        terms = [take_rows(rows, choice) for choice in self.row_of_slot.T]
        if gates is not None:
            kept = jnp.where(self.row_of_slot < len(rows), gates, 0)
            terms = [gate[:, None] * term for gate, term in zip(kept.T, terms, strict=True)]
        return sum(terms[1:], terms[0])


def forward(
    rows: int, inputs: Inputs, experts: jax.Array, save: bool
) -> tuple[jax.Array, list[jax.Array]]:
    if not save and few.suits(inputs, experts):
        return few.forward(inputs, experts), []
    form = inputs.params.form
    groups = _SortedGroups(rows, inputs, experts)
    tokens = take_rows(inputs.x, groups.tokens)
    if not fused_gate(form):  # Mosaic cannot compile every activation that a user may write.
        outputs, saved = grouped.forward(form, groups, tokens, groups.gates)
        return groups.sum_by_token(outputs).astype(inputs.x.dtype), saved

    def finish(*products: jax.Array) -> list[jax.Array]:
        return [form.activation(*products), *(products if save else ())]

    hidden, *saved = groups.finished_products(tokens, form.inputs, finish)
    y = groups.sum_by_token(groups.product(hidden, OUTPUT), inputs.gates)
    return y.astype(inputs.x.dtype), saved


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
