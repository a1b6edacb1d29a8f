"""The compiled side of the engine: T tokens through the model, with its KV cache.

Each block is a call of its own. Blocks that are alike then share one small program, so compiling
takes no longer for a deep model than for a shallow one.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.model import Transformer
from moe_jax.model.cache import LayerCache, Places, empty_cache
from moe_jax.model.rotary import rotation
from moe_jax.model.transformer import Block
from moe_jax.parallel.sharding import gathered
from moe_jax.routing import Controls


class Routed(NamedTuple):
    """What one MoE layer did with T tokens."""

    experts: Any  # [T, K]
    gates: Any  # [T, K]
    inputs: Any  # [T, D] what the router and the experts saw


@functools.cache
def _compiled(function: Callable[..., Any], structure: Any, donate: tuple[int, ...]) -> Any:
    def traced(leaves: list[jax.Array], *args: Any) -> Any:
        return function(structure.unflatten(leaves), *args)

    return jax.jit(traced, donate_argnums=donate)


def _bind(function: Callable[..., Any], module: nnx.Module, *donate: int) -> Callable[..., Any]:
    """`function(module, ...)`, compiled. Flattening the module for each call would be slow."""
    leaves, structure = jax.tree.flatten(module)
    return functools.partial(_compiled(function, structure, donate), leaves)


def _begin(ends: Transformer, tokens: jax.Array, places: Places, top_k: jax.Array) -> Any:
    mask = places.sequences[None] >= 0
    x = jnp.where(mask[..., None], ends.embed(tokens[None]), 0)  # The CPU kernels skip zeros.
    options = {"mask": mask, "controls": Controls(top_k=top_k[None])}
    return x, (rotation(ends.config, places.positions), places, options)


def _block(
    block: Block, cache: LayerCache, x: jax.Array, context: Any, records: bool = False
) -> Any:
    (turn, places, options), block = context, gathered(block)
    before, cache = block.attend(x, turn, (cache, places))
    x, routing = block.feed(before, **options)
    if not records or routing is None:
        return x, cache, None
    return x, cache, Routed(routing.experts[0], routing.gates[0], block.ffn_norm(before)[0])


_recording_block = functools.partial(_block, records=True)


def _logits(ends: Transformer, x: jax.Array) -> jax.Array:
    return ends.unembed(x)[0]


def _log_probs(ends: Transformer, x: jax.Array, targets: jax.Array) -> jax.Array:
    logits = _logits(ends, x)
    return jnp.take_along_axis(logits, targets[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)


class Runner:
    def __init__(self, model: Transformer, pages: int, records: bool) -> None:
        ends = copy.copy(model)
        ends.blocks = nnx.List()
        self._begin, self.logits, self.log_probs = (
            _bind(function, ends) for function in (_begin, _logits, _log_probs)
        )
        self._blocks = [
            _bind(_recording_block if records else _block, block, 1) for block in model.blocks
        ]
        new_cache = jax.jit(empty_cache, static_argnums=(0, 1, 2))
        self._caches = [new_cache(model.config, model.moe.backend, pages) for _ in model.blocks]

    def run(
        self, tokens: np.ndarray, places: Places, top_k: np.ndarray
    ) -> tuple[Any, list[Routed]]:
        """The last block's output [1, T, D], and each MoE layer's routing if it is recorded."""
        (x, context), records = self._begin(tokens, places, top_k), []
        for layer, block in enumerate(self._blocks):
            x, self._caches[layer], routing = block(self._caches[layer], x, context)
            records += [routing] if routing else []
        return x, records
