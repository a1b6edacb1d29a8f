"""The `xla` backend: a scan over tiles of sorted assignments, each tile within one expert.

Only an expert's last tile is padded, so the work follows the number of assignments. The number of
tiles is a static bound, since an accelerator would have to send a computed one to the host.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax.experts.params import ExpertParams, Inputs
from moe_jax.experts.rows import as_bits, sort_by_expert, swiglu_backward, take_rows
from moe_jax.int8 import converted
from moe_jax.kernels.varying import vary_like

_MAX_TILE = 1024

# How many values one step of the scan handles: what fits a CPU's cache, or repays a GPU's launches.
_STEP_VALUES_CPU, _STEP_VALUES_ACCELERATOR = 1 << 20, 1 << 25


class _Tiles(NamedTuple):
    """Each step of the scan takes G tiles. Padding points just past the end of what it indexes."""

    expert: jax.Array  # [steps, G]
    slots: jax.Array  # [steps, G, size] token · K + choice
    tokens: jax.Array  # [steps, G, size]
    scale: jax.Array  # [steps, G, size, 1] the slot's gate


def _tiling(rows: int, num_experts: int, width: int, d_model: int) -> tuple[int, int, int]:
    """Steps, tiles per step and rows per tile that suffice for any load."""
    # Up to half an expert's even share: larger tiles pad more, smaller ones reread the weights.
    size = min(_MAX_TILE, max(8, 1 << (rows // (2 * num_experts)).bit_length() >> 1))
    busy = min(num_experts, rows)
    count = busy + (rows - busy) // size
    budget = _STEP_VALUES_CPU if jax.default_backend() == "cpu" else _STEP_VALUES_ACCELERATOR
    steps = -(-count // max(1, budget // (3 * d_model * width + size * (d_model + 2 * width))))
    return steps, -(-count // steps), size


def _tiles(rows: int, inputs: Inputs, experts: jax.Array) -> _Tiles:
    steps, per_step, size = _tiling(rows, *inputs.params.gate.shape)
    order, counts = sort_by_expert(experts, len(inputs.params.gate), rows)
    tile_counts = -(-counts // size)
    ends, tile_ends = jnp.cumsum(counts), jnp.cumsum(tile_counts)

    index = jnp.arange(steps * per_step).reshape(steps, per_step)
    expert = jnp.searchsorted(tile_ends, index, side="right", method="compare_all")
    start = take_rows(ends - counts - (tile_ends - tile_counts) * size, expert) + index * size
    row = start[..., None] + jnp.arange(size)[None, None]
    slots = jnp.where(row < take_rows(ends, expert)[..., None], take_rows(order, row), experts.size)
    scale = take_rows(inputs.gates.ravel(), slots)[..., None]
    return _Tiles(expert, slots, slots // experts.shape[1], scale)


def _dot(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a, b, preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


def _weights(bits: ExpertParams, tile: _Tiles, like: Inputs) -> list[jax.Array]:
    return [converted(w[tile.expert].view(like.params.gate.dtype), like.x.dtype) for w in bits]


def forward(rows: int, inputs: Inputs, experts: jax.Array, save: bool) -> tuple[jax.Array, Any]:
    dtype = inputs.x.dtype
    params, x, gates = jax.tree.map(as_bits, inputs)

    def body(y: jax.Array, tile: _Tiles) -> Any:
        w_gate, w_up, w_down = _weights(params, tile, inputs)
        tokens = take_rows(x, tile.tokens).view(dtype)
        gate, up = _dot("gtd,gfd->gtf", tokens, w_gate), _dot("gtd,gfd->gtf", tokens, w_up)
        hidden = (tile.scale * jax.nn.silu(gate) * up).astype(dtype)
        y = y.at[tile.tokens].add(_dot("gtf,gdf->gtd", hidden, w_down), mode="drop")
        return y, (as_bits(gate.astype(dtype)), as_bits(up.astype(dtype))) if save else None

    zeros = vary_like(jnp.zeros(x.shape, gates.dtype), x)
    y, saved = lax.scan(body, zeros, _tiles(rows, inputs, experts))
    return y.astype(dtype), saved


def plain(rows: int, inputs: Inputs, experts: jax.Array) -> jax.Array:
    """The forward pass in a form that JAX can differentiate by itself: no floats as integers."""
    wide = jax.tree.map(lambda array: array.astype(inputs.gates.dtype), inputs)
    return forward(rows, wide, experts, save=False)[0].astype(inputs.x.dtype)


def backward(rows: int, inputs: Inputs, experts: jax.Array, saved: Any, dy: jax.Array) -> Inputs:
    dtype = dy.dtype
    (params, x, gates), dy = jax.tree.map(as_bits, (inputs, dy))

    def body(sums: Any, step: Any) -> Any:
        (d_params, dx), (tile, saved) = sums, step
        w_gate, w_up, w_down = _weights(params, tile, inputs)
        tokens = take_rows(x, tile.tokens).view(dtype)
        d_tokens = take_rows(dy, tile.tokens).view(dtype)
        gate, up = (half.view(dtype).astype(gates.dtype) for half in saved)
        d_hidden = _dot("gtd,gdf->gtf", d_tokens, w_down)
        hidden, d_gate, d_up, d_scale = swiglu_backward(gate, up, tile.scale, d_hidden, dtype)
        d_inputs = _dot("gtf,gfd->gtd", d_gate, w_gate) + _dot("gtf,gfd->gtd", d_up, w_up)
        products = (
            _dot("gtf,gtd->gfd", d_gate, tokens),
            _dot("gtf,gtd->gfd", d_up, tokens),
            _dot("gtd,gtf->gdf", d_tokens, hidden),
        )
        d_params = [
            total.at[tile.expert].add(product, mode="drop")
            for total, product in zip(d_params, products, strict=True)
        ]
        dx = dx.at[tile.tokens].add(d_inputs, mode="drop")
        return (d_params, dx), d_scale

    zeros = [jnp.zeros(w.shape, gates.dtype) for w in params], jnp.zeros(x.shape, gates.dtype)
    tiles = _tiles(rows, inputs, experts)
    (d_params, dx), d_scale = lax.scan(body, vary_like(zeros, x), (tiles, saved))
    d_gates = jnp.zeros_like(gates.ravel()).at[tiles.slots].set(d_scale, mode="drop")
    d_params = ExpertParams(*d_params).astype(inputs.params.gate.dtype)
    return Inputs(d_params, dx.astype(dtype), d_gates.reshape(gates.shape))
