"""The `xla` backend: a scan over tiles of sorted assignments, each tile within one expert.

Only an expert's last tile is padded, so the work follows the number of assignments. In training the
number of tiles is a static bound, since a GPU would have to send a computed one to the host.
Inference stops after the last tile in use, since a lower k, stand-ins or a mesh leave most unused.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax.experts import few, grouped, ragged
from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.experts.rows import as_bits, sort_by_expert, take_rows
from moe_jax.kernels.backends import target_platform
from moe_jax.kernels.products import einsum
from moe_jax.kernels.varying import vary_like

_MAX_TILE = 1024

# How many values one step of the scan handles: what fits a CPU's cache, or repays a GPU's launches.
_STEP_VALUES_CPU = 1 << 20
_STEP_VALUES_ACCELERATOR = 1 << 25

Saved = list[jax.Array] | None  # By step of the scan, the products before the activation.


class _Tiles(NamedTuple):
    """Each step of the scan takes G tiles. Padding points just past the end of what it indexes."""

    expert: jax.Array  # [steps, G]
    slots: jax.Array  # [steps, G, size] token · K + choice
    tokens: jax.Array  # [steps, G, size]
    gates: jax.Array  # [steps, G, size, 1]


def _tiling(rows: int, num_experts: int, width: int, d_model: int) -> tuple[int, int, int]:
    """Steps, tiles per step and rows per tile that suffice for any load."""
    # Up to half an expert's even share: larger tiles pad more, smaller ones reread the weights.
    size = min(_MAX_TILE, max(8, 1 << (rows // (2 * num_experts)).bit_length() >> 1))
    busy = min(num_experts, rows)
    count = busy + (rows - busy) // size
    budget = _STEP_VALUES_CPU if target_platform() == "cpu" else _STEP_VALUES_ACCELERATOR
    steps = -(-count // max(1, budget // (3 * d_model * width + size * (d_model + 2 * width))))
    return steps, -(-count // steps), size


def _tiles(rows: int, inputs: Inputs, experts: jax.Array, distinct: int) -> _Tiles:
    steps, per_step, size = _tiling(rows, distinct, *inputs.params.shape[1:])
    order, counts = sort_by_expert(experts, inputs.params.shape[0], rows)
    tile_counts = -(-counts // size)
    ends = jnp.cumsum(counts)
    tile_ends = jnp.cumsum(tile_counts)

    index = jnp.arange(steps * per_step).reshape(steps, per_step)
    expert = jnp.searchsorted(tile_ends, index, side="right", method="compare_all")
    start = take_rows(ends - counts - (tile_ends - tile_counts) * size, expert) + index * size
    row = start[..., None] + jnp.arange(size)[None, None]
    slots = jnp.where(row < take_rows(ends, expert)[..., None], take_rows(order, row), experts.size)
    gates = take_rows(inputs.gates.ravel(), slots)[..., None]
    return _Tiles(expert, slots, slots // experts.shape[1], gates)


class _TileGroups:
    """The grouped products of one step's tiles, whose rows are [G, size, width]."""

    def __init__(self, inputs: Inputs, bits: ExpertParams, experts: jax.Array) -> None:
        self._weights = jax.tree.map(
            lambda own, array: own[experts].view(array.dtype), bits.arrays, inputs.params.arrays
        )

    def product(self, rows: jax.Array, matrix: str) -> jax.Array:
        return einsum("gti,goi->gto", rows, self._weights[matrix])

    def transposed_products(self, rows: dict[str, jax.Array]) -> jax.Array:
        first, *others = (
            einsum("gto,goi->gti", own, self._weights[matrix]) for matrix, own in rows.items()
        )
        return sum(others, first)

    def outer_product(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return einsum("gto,gti->goi", left, right)

    def bias(self, name: str) -> jax.Array:
        return self._weights[name][:, None]

    def total(self, rows: jax.Array) -> jax.Array:
        return rows.sum(1)


def _is_few(params: ExpertParams, experts: jax.Array, distinct: int) -> bool:
    return target_platform() == "gpu" and few.suits(params, experts, distinct)


def slot_outputs(
    params: ExpertParams, x: jax.Array, experts: jax.Array, distinct: int
) -> jax.Array:
    if _is_few(params, experts, distinct):
        return few.slot_outputs(params, x, experts)
    slots = experts.reshape(-1, 1)
    inputs = Inputs(params, jnp.repeat(x, experts.shape[1], 0), jnp.ones(slots.shape))
    return forward(len(slots), inputs, slots, False, distinct)[0].reshape(*experts.shape, -1)


def forward(
    rows: int, inputs: Inputs, experts: jax.Array, save: bool, distinct: int | None = None
) -> tuple[jax.Array, Saved]:
    distinct = distinct or inputs.params.shape[0]
    if target_platform() == "tpu":
        return ragged.forward(rows, inputs, experts, save)
    if not save and _is_few(inputs.params, experts, distinct):
        return few.forward(inputs, experts), None
    tiles = _tiles(rows, inputs, experts, distinct)
    return _forward_by_tile(tiles, inputs, save, skips_unused=not save)


def _forward_by_tile(
    all_tiles: _Tiles, inputs: Inputs, save: bool, skips_unused: bool
) -> tuple[jax.Array, Saved]:
    dtype = inputs.x.dtype
    bits = jax.tree.map(as_bits, inputs)

    def step(y: jax.Array, tiles: _Tiles) -> tuple[jax.Array, Saved]:
        groups = _TileGroups(inputs, bits.params, tiles.expert)
        tokens = take_rows(bits.x, tiles.tokens).view(dtype)
        outputs, products = grouped.forward(inputs.params.form, groups, tokens, tiles.gates)
        y = y.at[tiles.tokens].add(outputs, mode="drop")
        return y, list(map(as_bits, products)) if save else None

    zeros = vary_like(jnp.zeros(inputs.x.shape, inputs.gates.dtype), inputs.x)
    if skips_unused:

        def step_at(index: jax.Array, y: jax.Array) -> jax.Array:
            return step(y, jax.tree.map(lambda array: array[index], all_tiles))[0]

        used = jnp.sum(all_tiles.expert[:, 0] < inputs.params.shape[0])
        return lax.fori_loop(0, used, step_at, zeros).astype(dtype), None
    y, saved = lax.scan(step, zeros, all_tiles)
    return y.astype(dtype), saved


def plain(rows: int, inputs: Inputs, experts: jax.Array) -> jax.Array:
    """The forward pass in a form that JAX can differentiate by itself: no floats as integers."""
    wide = jax.tree.map(lambda array: array.astype(inputs.gates.dtype), inputs)
    tiles = _tiles(rows, wide, experts, inputs.params.shape[0])
    y, _ = _forward_by_tile(tiles, wide, save=False, skips_unused=False)
    return y.astype(inputs.x.dtype)


def backward(
    rows: int, inputs: Inputs, experts: jax.Array, saved: list[jax.Array], dy: jax.Array
) -> Inputs:
    if target_platform() == "tpu":
        return ragged.backward(rows, inputs, experts, saved, dy)
    dtype = dy.dtype
    bits = jax.tree.map(as_bits, inputs)
    dy_bits = as_bits(dy)

    def step(sums: Inputs, scanned: tuple[_Tiles, list[jax.Array]]) -> tuple[Inputs, jax.Array]:
        tiles, products = scanned
        own = grouped.backward(
            inputs.params.form,
            _TileGroups(inputs, bits.params, tiles.expert),
            take_rows(bits.x, tiles.tokens).view(dtype),
            tiles.gates,
            [product.view(dtype) for product in products],
            take_rows(dy_bits, tiles.tokens).view(dtype),
        )
        d_weights = {
            name: total.at[tiles.expert].add(own.weights[name], mode="drop")
            for name, total in sums.params.arrays.items()
        }
        dx = sums.x.at[tiles.tokens].add(own.rows, mode="drop")
        return Inputs(sums.params.replace(**d_weights), dx, sums.gates), own.gates

    zeros = jax.tree.map(lambda array: jnp.zeros(array.shape, inputs.gates.dtype), inputs)
    tiles = _tiles(rows, inputs, experts, inputs.params.shape[0])
    sums, by_slot = lax.scan(step, vary_like(zeros, inputs.x), (tiles, saved))
    d_gates = sums.gates.ravel().at[tiles.slots].set(by_slot, mode="drop").reshape(experts.shape)
    gradients = sums._replace(gates=d_gates)
    return jax.tree.map(lambda gradient, array: gradient.astype(array.dtype), gradients, inputs)
