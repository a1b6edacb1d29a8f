"""The compiled side of the engine: T tokens through the model, with its KV cache.

A few blocks make a *stage*, which is a call of its own. Stages that are alike share one small
program, so compiling takes no longer for a deep model than for a shallow one.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from moe_jax.inference import blocks
from moe_jax.inference.blocks import Batch, Context, Layer, Routed
from moe_jax.inference.expert_cache import ExpertCache
from moe_jax.inference.steering import Steering
from moe_jax.model import Transformer
from moe_jax.model.cache import LayerCache, empty_cache

_STAGE_BLOCKS = 4  # More would compile longer, and fewer would spend more time between calls.


@functools.cache
def _compiled(function: Callable[..., Any], structure: Any, donate: tuple[int, ...]) -> Any:
    def traced(leaves: list[jax.Array], *args: Any) -> Any:
        return function(structure.unflatten(leaves), *args)

    return jax.jit(traced, donate_argnums=donate)


def _bind(function: Callable[..., Any], module: Any, *donate: int) -> Callable[..., Any]:
    """`function(module, ...)`, compiled. Flattening the module for each call would be slow."""
    leaves, structure = jax.tree.flatten(module)
    return functools.partial(_compiled(function, structure, donate), leaves)


class Runner:
    def __init__(
        self, model: Transformer, pages: int, records: bool, steers: bool,
        experts: ExpertCache | None,
    ) -> None:  # fmt: skip
        ends = copy.copy(model)
        ends.blocks = nnx.List()
        self._begin, self.logits = _bind(blocks.begin, ends), _bind(blocks.logits, ends)
        self.log_probs = _bind(blocks.log_probs, ends)
        self.alternatives = _bind(blocks.alternatives, ends)
        self.divergence = _bind(blocks.divergence, ends)
        self._model, self._experts, self._steers = model, experts, steers
        self._run_stage = blocks.recording_stage if records else blocks.stage
        self._size, count = 1 if experts else _STAGE_BLOCKS, len(model.blocks)
        self._stages = [self._stage(first) for first in range(0, count, self._size)]
        new_cache = jax.jit(empty_cache, static_argnums=(0, 1, 2))
        caches = [new_cache(model.config, model.moe.backend, pages) for _ in range(count)]
        self._caches = [caches[first : first + self._size] for first in range(0, count, self._size)]

    def _stage(self, first: int) -> Callable[..., Any]:
        every: list[Any] = list(self._model.blocks)
        places, modules = list(self._model.moe_layers), every[first : first + self._size]
        for number, place in enumerate(places if self._steers or self._experts else ()):
            if first <= place < first + self._size:
                modules[place - first] = Layer(every[place], jax.device_put(np.int32(number)))
        if not (self._experts and first in places):
            return _bind(self._run_stage, modules, 1)
        number = places.index(first)
        following = every[places[(number + 1) % len(places)]]
        layer = modules[0]._replace(following=(following.ffn_norm, following.ffn.router))
        return _through_cache(self._experts, number, layer)

    def bind(self, number: int) -> None:
        """Takes the arrays that the MoE layer of that number now has."""
        index = list(self._model.moe_layers)[number] // self._size
        self._stages[index] = self._stage(index * self._size)

    def run(self, batch: Batch) -> tuple[Any, list[Routed]]:
        """The last block's output [1, T, D], and each MoE layer's routing if it is recorded."""
        steering, records = batch.steering, []
        by_token = batch.top_k[None], *(steering[1:] if steering else ())
        x, turn, places, mask, (top_k, *own) = self._begin(batch.tokens, batch.places, by_token)
        context = Context(turn, places, mask, top_k, steering and Steering(steering.tables, *own))
        with self._experts.step(batch) if self._experts else contextlib.nullcontext():
            for index, stage in enumerate(self._stages):
                x, self._caches[index], routed = stage(self._caches[index], x, context)
                records += routed
            # The cache may reuse the last layer's slots as soon as it is asked again.
            return x.block_until_ready() if self._experts else x, records


def _through_cache(experts: ExpertCache, number: int, layer: Layer) -> Callable[..., Any]:
    """A stage of one MoE block, in two halves, between which the host finds its experts."""
    first_half = _bind(blocks.first_half, layer, 1)
    second_half = _bind(blocks.second_half, layer.block)

    def run(caches: list[LayerCache], x: jax.Array, context: Context) -> Any:
        x, cache, routed, ahead = first_half(caches[0], x, context)
        chosen = np.asarray(routed.experts)
        provider, numbers = experts.provide(number, chosen)
        renumbered = routed._replace(experts=numbers)
        experts.prefetch(number + 1, np.asarray(ahead))
        x, norms, candidate_norms = second_half(x, renumbered, provider, context.steering)
        routed = routed._replace(experts=chosen, norms=norms, candidate_norms=candidate_norms)
        return x, [cache], [routed]

    return run
