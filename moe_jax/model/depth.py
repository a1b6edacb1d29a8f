"""Runs a model's blocks in turn: one by one, or in a loop whose body is compiled once."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from moe_jax.config import ModelConfig
from moe_jax.model.block import Block, BlockOutput, packing
from moe_jax.model.moe import RoutingOptions
from moe_jax.parameters import ParamInfo, map_parameters
from moe_jax.routing import KEEP_ROUTING, Controls, Routing
from moe_jax.routing.record import stack_layers
from moe_jax.trees import shapes_of

_LONGEST_PATTERN = 8

Result = tuple[jax.Array, Routing | None]  # The residual stream, and the MoE layers' routing.


class _Repeat(NamedTuple):
    """The `length` layers from `first` on are followed by others like them, `turns` in all."""

    first: int
    length: int
    turns: int

    @property
    def end(self) -> int:
        return self.first + self.length * self.turns


def _repeats(blocks: list[Block]) -> Iterator[_Repeat]:
    """Covers all layers. A pattern may be longer than one, as where every other has a window."""
    kinds = [jax.tree.flatten(shapes_of(block)) for block in blocks]

    def repeat(first: int, length: int) -> _Repeat:
        found = _Repeat(first, length, 1)
        while kinds[found.end : found.end + length] == kinds[first : first + length]:
            found = found._replace(turns=found.turns + 1)
        return found

    first = 0
    while first < len(blocks):
        candidates = (repeat(first, length + 1) for length in range(_LONGEST_PATTERN))
        best = max(candidates, key=lambda found: found.length * (found.turns - 1))
        yield best
        first = best.end


class BlockInputs(NamedTuple):
    """What the blocks get beside the residual stream.

    Attributes:
        options: for every router.
        by_layer: further controls, whose arrays have the MoE layers on a first axis.
        positions: [B, S] if rows pack several documents, each token's position within its own.
    """

    options: RoutingOptions
    by_layer: Controls | None = None
    positions: jax.Array | None = None

    def options_of(self, config: ModelConfig, layer: ArrayLike) -> RoutingOptions:
        key = self.options.get("key")
        options = self.options | {"key": None if key is None else jax.random.fold_in(key, layer)}
        if self.by_layer is None or not config.moe_layers:
            return options
        number = jnp.sum(jnp.array(config.moe_layers) < layer)
        arrays = self.by_layer._asdict().items()
        own = {name: jnp.asarray(array)[number] for name, array in arrays if array is not None}
        return options | {"controls": (options.get("controls") or Controls())._replace(**own)}


def run_blocks(
    config: ModelConfig,
    inputs: BlockInputs,
    x: jax.Array,
    blocks: list[Block],
    first: ArrayLike = 0,
) -> Result:
    """`first` is the number of the first of these layers."""
    records = []
    for offset, block in enumerate(blocks):
        run: Callable[..., BlockOutput] = type(block).__call__
        if config.remat:
            run = jax.checkpoint(run, policy=KEEP_ROUTING)
        options = inputs.options_of(config, first + offset)
        x, _, routing = run(block, x, **packing(block, inputs.positions), **options)
        if routing is not None:
            records.append(routing)
    return x, stack_layers(records) if records else None


def scan_blocks(
    config: ModelConfig, inputs: BlockInputs, x: jax.Array, blocks: list[Block]
) -> Result:
    """As `run_blocks`, with a loop over layers that are alike. For that it stacks their weights,
    which makes a copy of them in the dtype that they compute in."""

    def as_computed(weight: jax.Array, info: ParamInfo) -> jax.Array:
        return weight.astype(config.dtype) if info.allows_low_precision else weight

    run = functools.partial(run_blocks, config, inputs)
    parts = []
    for repeat in _repeats(blocks):
        firsts = range(repeat.first, repeat.end, repeat.length)
        patterns = [blocks[first : first + repeat.length] for first in firsts]
        if repeat.turns == 1:
            x, routing = run(x, patterns[0], repeat.first)
        else:
            stacks = jax.tree.map(
                lambda *own: jnp.stack(own), *map_parameters(as_computed, patterns)
            )
            x, routing = jax.lax.scan(lambda x, own: run(x, *own), x, (stacks, jnp.array(firsts)))
            routing = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), routing)
        if routing is not None:
            parts.append(routing)
    return x, stack_layers(parts, jnp.concatenate) if parts else None
