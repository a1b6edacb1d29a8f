"""The compiled side of the engine: T tokens through the model, with its KV cache.

Each block is a call of its own. Blocks that are alike then share one small program, so compiling
takes no longer for a deep model than for a shallow one.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.experts.provider import Provider
from moe_jax.inference.expert_cache import ExpertCache
from moe_jax.model import Transformer
from moe_jax.model.cache import LayerCache, Places, empty_cache
from moe_jax.model.rotary import rotation
from moe_jax.model.transformer import Block
from moe_jax.parallel.sharding import gathered
from moe_jax.routing import Controls, route, router_logits
from moe_jax.routing.selection import top_experts

MAX_ALTERNATIVES = 20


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


def _bind(function: Callable[..., Any], module: Any, *donate: int) -> Callable[..., Any]:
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


def _route(
    modules: tuple[Any, Any, Any], cache: LayerCache, x: jax.Array, context: Any, guesses: int
) -> Any:
    """A block up to its routing, and a guess at the next MoE layer's: its router on this state."""
    (block, next_norm, next_router), (turn, places, options) = modules, context
    x, cache = block.attend(x, turn, (cache, places))
    inputs = block.ffn_norm(x)
    routing = route(block.ffn.router.params, inputs, block.ffn.config, **options)
    choices = routing.experts[0]
    if guesses:
        ranked = top_experts(router_logits(next_router.params, next_norm(x)[0]), guesses)
        choices = jnp.concatenate([choices, jnp.where(choices[:, :1] < 0, -1, ranked)], 1)
    return x, cache, Routed(choices, routing.gates[0], inputs[0])


@functools.cache
def _route_with(guesses: int) -> Callable[..., Any]:
    return functools.partial(_route, guesses=guesses)


def _mix(block: Any, x: jax.Array, routed: Routed, provider: Provider) -> jax.Array:
    experts, gates, inputs = (array[None] for array in routed)
    return block.add(x, block.ffn.mix(inputs, provider, experts, gates, None))


def _logits(ends: Transformer, x: jax.Array) -> jax.Array:
    return ends.unembed(x)[0]


def _log_probs(ends: Transformer, x: jax.Array, targets: jax.Array) -> jax.Array:
    logits = _logits(ends, x)
    return jnp.take_along_axis(logits, targets[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)


def _alternatives(ends: Transformer, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    log_probs = jax.nn.log_softmax(_logits(ends, x))
    return jax.lax.top_k(log_probs, min(MAX_ALTERNATIVES, log_probs.shape[1]))


class Runner:
    def __init__(
        self, model: Transformer, pages: int, records: bool, experts: ExpertCache | None
    ) -> None:
        ends = copy.copy(model)
        ends.blocks = nnx.List()
        self._begin, self.logits, self.log_probs, self.alternatives = (
            _bind(function, ends) for function in (_begin, _logits, _log_probs, _alternatives)
        )
        self._blocks = [
            _bind(_recording_block if records else _block, block, 1) for block in model.blocks
        ]
        if experts:
            layers = [model.blocks[layer] for layer in model.moe_layers]
            for number, layer in enumerate(model.moe_layers):
                self._blocks[layer] = _through_cache(experts, number, layers)
        self._experts = experts
        new_cache = jax.jit(empty_cache, static_argnums=(0, 1, 2))
        self._caches = [new_cache(model.config, model.moe.backend, pages) for _ in model.blocks]

    def run(
        self, tokens: np.ndarray, places: Places, top_k: np.ndarray
    ) -> tuple[Any, list[Routed]]:
        """The last block's output [1, T, D], and each MoE layer's routing if it is recorded."""
        (x, context), records = self._begin(tokens, places, top_k), []
        with self._experts.lock if self._experts else contextlib.nullcontext():
            for layer, block in enumerate(self._blocks):
                x, self._caches[layer], routing = block(self._caches[layer], x, context)
                records += [routing] if routing else []
            # The cache may reuse the last layer's slots as soon as it is asked again.
            return x.block_until_ready() if self._experts else x, records


def _through_cache(experts: ExpertCache, number: int, layers: list[Any]) -> Callable[..., Any]:
    """MoE layer `number`, in two halves between which the host finds its experts."""
    block, following, moe = layers[number], layers[(number + 1) % len(layers)], layers[0].ffn.config
    guesses = min(moe.num_experts, round(experts.guesses * moe.top_k))
    first_half = _bind(_route_with(guesses), (block, following.ffn_norm, following.ffn.router), 1)
    second_half = _bind(_mix, block)

    def run(cache: LayerCache, x: jax.Array, context: Any) -> Any:
        x, cache, routed = first_half(cache, x, context)
        choices = np.asarray(routed.experts)
        chosen = choices[:, : moe.top_k]
        provider, numbers = experts.provide(number, chosen)
        if guesses and number + 1 < len(layers):
            experts.prefetch(number + 1, choices[:, moe.top_k :])
        x = second_half(x, routed._replace(experts=numbers), provider)
        return x, cache, routed._replace(experts=chosen)

    return run
