"""The `mosaic` backend: grouped products on a Hopper GPU, over assignments sorted by expert.

The kernels need whole tiles, so each expert's rows and all widths are padded with zeros.
"""

import jax
import jax.numpy as jnp

from moe_jax.experts import few, grouped
from moe_jax.experts.forms import OUTPUT, is_fully_fused
from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.experts.rows import count_by_expert, sort_by_expert, take_rows
from moe_jax.kernels.gpu import hopper, quantized
from moe_jax.quantization import is_quantized


def _padding(width: int) -> int:
    return max(hopper.MIN_WIDTH - width, -width % hopper.WIDTH_TILE)


def _padded(array: jax.Array) -> jax.Array:
    """Pads every axis but the first to a width that the kernels take."""
    return jnp.pad(array, [(0, 0), *((0, _padding(size)) for size in array.shape[1:])])


class _Groups:
    """R rows in tiles, of which each expert has its own. An index past the end means "none".

    Attributes:
        row_of_slot: [T, K]
    """

    row_of_slot: jax.Array

    def __init__(self, params: ExpertParams, tile_counts: jax.Array, most_tiles: int) -> None:
        self._params = params
        self._count = params.shape[0]
        numbers = jnp.arange(self._count + 1)
        starts = jnp.where(numbers[None, :-1] < numbers[:, None], tile_counts[None], 0).sum(1)
        owners = jnp.searchsorted(
            starts[1:], jnp.arange(most_tiles), side="right", method="compare_all"
        )
        self._tiles = hopper.RowTiles(starts, owners)
        self._experts = jnp.repeat(owners, hopper.ROW_TILE)

    def finished_products(
        self, rows: jax.Array, names: tuple[str, ...], finish: hopper.Finish
    ) -> list[jax.Array]:
        matrices = [self._params.arrays[name] for name in names]
        results = hopper.products(_padded(rows), list(map(_padded, matrices)), self._tiles, finish)
        return [result[:, : matrices[0].shape[1]] for result in results]

    def product(self, rows: jax.Array, matrix: str) -> jax.Array:
        if is_quantized(stack := self._params.arrays[matrix]):
            return quantized.grouped_product(rows, stack, self._tiles)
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


class _SortedGroups(_Groups):
    """Each expert's rows are its own tokens.

    Attributes:
        tokens: [R] the token in each row.
        gates: [R, 1]
    """

    def __init__(self, rows: int, inputs: Inputs, experts: jax.Array, distinct: int) -> None:
        order, sizes = sort_by_expert(experts, inputs.params.shape[0], rows)
        busy = min(distinct, rows)
        most_tiles = busy + (rows - busy) // hopper.ROW_TILE  # Enough for any load.
        super().__init__(inputs.params, -(-sizes // hopper.ROW_TILE), most_tiles)

        row_numbers = jnp.arange(len(self._experts))
        ranks = row_numbers - self._tiles.starts[self._experts] * hopper.ROW_TILE
        places = (jnp.cumsum(sizes) - sizes)[self._experts] + ranks
        slots = jnp.where(ranks < take_rows(sizes, self._experts), order[places], experts.size)
        self.tokens = slots // experts.shape[1]
        self.gates = take_rows(inputs.gates.ravel(), slots)[:, None]
        row_of_slot = jnp.full(experts.size, len(slots)).at[slots].set(row_numbers, mode="drop")
        self.row_of_slot = row_of_slot.reshape(experts.shape)


class _ChosenGroups(_Groups):
    """All tokens fit in one tile, as in decode. Each chosen expert takes them all, unsorted."""

    def __init__(self, params: ExpertParams, experts: jax.Array, distinct: int) -> None:
        is_chosen = count_by_expert(experts, params.shape[0]) > 0
        super().__init__(params, is_chosen.astype(jnp.int32), min(distinct, experts.size))
        rows = self._tiles.starts[experts] * hopper.ROW_TILE + jnp.arange(len(experts))[:, None]
        is_real = (experts >= 0) & (experts < self._count)
        self.row_of_slot = jnp.where(is_real, rows, len(self._experts))


def _outputs(
    rows: int, inputs: Inputs, experts: jax.Array, save: bool, distinct: int
) -> tuple[_Groups, jax.Array, list[jax.Array]]:
    """The groups, their rows' outputs before the gates, and what the backward pass needs."""
    groups: _Groups
    if len(experts) <= hopper.ROW_TILE and not save:
        groups = _ChosenGroups(inputs.params, experts, distinct)
        tokens = jnp.pad(inputs.x, ((0, hopper.ROW_TILE - len(experts)), (0, 0)))
    else:
        groups = _SortedGroups(rows, inputs, experts, distinct)
        tokens = take_rows(inputs.x, groups.tokens)
    form = inputs.params.form
    # Mosaic cannot compile every activation that a user may write.
    if inputs.params.is_quantized or not is_fully_fused(form):
        return groups, *grouped.forward(form, groups, tokens, 1)

    def finish(*products: jax.Array) -> list[jax.Array]:
        return [form.activation(*products), *(products if save else ())]

    hidden, *saved = groups.finished_products(tokens, form.inputs, finish)
    return groups, groups.product(hidden, OUTPUT), saved


def _is_better_in_xla(params: ExpertParams, experts: jax.Array, distinct: int) -> bool:
    """For a few tokens, padding all weights would cost far more than the products. Quantised ones
    XLA reads with fewer kernels."""
    needs_padding = any(_padding(size) for size in params.shape[1:])
    return (needs_padding or params.is_quantized) and few.suits(params, experts, distinct)


def slot_outputs(
    params: ExpertParams, x: jax.Array, experts: jax.Array, distinct: int
) -> jax.Array:
    if _is_better_in_xla(params, experts, distinct):
        return few.slot_outputs(params, x, experts)
    inputs = Inputs(params, x, jnp.ones(experts.shape))
    groups, outputs, _ = _outputs(experts.size, inputs, experts, False, distinct)
    return take_rows(outputs, groups.row_of_slot)


def forward(
    rows: int, inputs: Inputs, experts: jax.Array, save: bool, distinct: int | None = None
) -> tuple[jax.Array, list[jax.Array]]:
    distinct = distinct or inputs.params.shape[0]
    if not save and _is_better_in_xla(inputs.params, experts, distinct):
        return few.forward(inputs, experts), []
    groups, outputs, saved = _outputs(rows, inputs, experts, save, distinct)
    return groups.sum_by_token(outputs, inputs.gates).astype(inputs.x.dtype), saved


def backward(
    rows: int, inputs: Inputs, experts: jax.Array, saved: list[jax.Array], dy: jax.Array
) -> Inputs:
    groups = _SortedGroups(rows, inputs, experts, inputs.params.shape[0])
    tokens = take_rows(inputs.x, groups.tokens)
    d_outputs = take_rows(dy, groups.tokens)
    own = grouped.backward(inputs.params.form, groups, tokens, groups.gates, saved, d_outputs)
    gradients = Inputs(
        inputs.params.replace(**own.weights),
        groups.sum_by_token(own.rows),
        take_rows(own.gates, groups.row_of_slot),
    )
    return jax.tree.map(lambda gradient, array: gradient.astype(array.dtype), gradients, inputs)
