"""The functions that the engine compiles, each for T tokens. The first argument is its module."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moe_jax.experts.provider import Provider, apply_guarded
from moe_jax.inference.steering import Steering
from moe_jax.model import Transformer
from moe_jax.model.cache import LayerCache, Places
from moe_jax.model.rotary import Rotation, rotation
from moe_jax.model.transformer import Block
from moe_jax.parallel.sharding import gathered
from moe_jax.routing import Controls, route, router_logits

MAX_ALTERNATIVES = 20


class Batch(NamedTuple):
    tokens: Any  # [T]
    places: Places
    top_k: Any  # [T]
    steering: Steering | None


class Routed(NamedTuple):
    """What one MoE layer did with T tokens."""

    experts: Any  # [T, K]
    gates: Any  # [T, K]
    inputs: Any  # [T, D] what the router and the experts saw
    norms: Any = None  # [T, K] of each expert's output before its gate, under steering
    candidate_gates: Any = None  # [T, 1] of an expert's new version
    candidate_norms: Any = None


class Context(NamedTuple):
    """What all blocks share in a step."""

    turn: Rotation
    places: Places
    mask: jax.Array
    top_k: jax.Array
    steering: Steering | None


class Layer(NamedTuple):
    block: Any
    number: jax.Array  # Among the MoE layers.
    following: tuple[Any, Any] | None = None  # The next one's norm and router, to look ahead.


def begin(ends: Transformer, tokens: jax.Array, places: Places, by_token: Any) -> Any:
    """It hands back `places` and `by_token` on the device, faster than `device_put` would."""
    mask = places.sequences[None] >= 0
    x = jnp.where(mask[..., None], ends.embed(tokens[None]), 0)  # The CPU kernels skip zeros.
    return x, rotation(ends.config, places.positions), places, mask, by_token


@functools.partial(jax.jit, static_argnums=4)  # Blocks that are alike are traced once.
def _plain_block(
    block: Block, cache: LayerCache, x: jax.Array, context: Context, records: bool
) -> Any:
    block = gathered(block)
    before, cache = block.attend(x, context.turn, (cache, context.places))
    x, routing = block.feed(before, mask=context.mask, controls=Controls(top_k=context.top_k))
    if not records or routing is None:
        return x, cache, None
    return x, cache, Routed(routing.experts[0], routing.gates[0], block.ffn_norm(before)[0])


def first_half(layer: Layer, cache: LayerCache, x: jax.Array, context: Context) -> Any:
    """An MoE block up to its routing, and the next router's logits [T, E] for this state."""
    (block, number, following), steering = layer, context.steering
    x, cache = block.attend(x, context.turn, (cache, context.places))
    inputs, ffn = block.ffn_norm(x), block.ffn
    controls = (
        steering.controls(number, context.top_k) if steering else Controls(top_k=context.top_k)
    )
    routing = route(ffn.router.params, inputs, ffn.config, mask=context.mask, controls=controls)
    experts, gates, taken = routing.experts[0], routing.gates[0], None
    if steering:
        experts, gates, taken = steering.assign(number, experts, gates)
    ahead = following and router_logits(following[1].params, following[0](x)[0])
    return x, cache, Routed(experts, gates, inputs[0], candidate_gates=taken), ahead


def second_half(
    block: Any, x: jax.Array, routed: Routed, provider: Provider, steering: Steering | None
) -> tuple[jax.Array, Any, Any]:
    """The rest of that block. Under steering, also the norms of its experts and its candidate."""
    experts, gates, inputs, _, taken, _ = routed
    if not steering:
        y = block.ffn.mix(inputs[None], provider, experts[None], gates[None], None)
        return block.add(x, y), None, None
    backend, candidate_norms = block.ffn.config.backend, None
    y, norms = apply_guarded(provider, inputs, experts, gates, backend)
    if steering.tables.penalty is not None:
        y += jnp.where(jnp.isfinite(norms), 0, steering.tables.penalty).sum(1, y.dtype)[:, None]
    if steering.tables.candidate is not None:
        slots = jnp.where(taken > 0, 0, -1)
        more, candidate_norms = apply_guarded(
            steering.tables.candidate, inputs, slots, taken, backend
        )
        y += more
    return block.add(x, block.ffn.add_shared(y[None], inputs[None])), norms, candidate_norms


@jax.jit
def _steered_block(layer: Layer, cache: LayerCache, x: jax.Array, context: Context) -> Any:
    x, cache, routed, _ = first_half(layer, cache, x, context)
    params = layer.block.ffn.experts.params
    x, norms, candidate_norms = second_half(layer.block, x, routed, params, context.steering)
    return x, cache, routed._replace(norms=norms, candidate_norms=candidate_norms)


def stage(
    modules: list, caches: list[LayerCache], x: jax.Array, context: Context, records: bool = False
) -> tuple[jax.Array, list[LayerCache], list[Routed]]:
    """Some blocks in turn. Each is a `Block`, or a `Layer` if it is steered."""
    longer, routed = [], []
    for module, cache in zip(modules, caches, strict=True):
        if isinstance(module, Layer):
            x, cache, record = _steered_block(module, cache, x, context)
        else:
            x, cache, record = _plain_block(module, cache, x, context, records)
        longer.append(cache)
        routed += [record] if record else []
    return x, longer, routed


recording_stage = functools.partial(stage, records=True)


def logits(ends: Transformer, x: jax.Array) -> jax.Array:
    return ends.unembed(x)[0]


def log_probs(ends: Transformer, x: jax.Array, targets: jax.Array) -> jax.Array:
    values = logits(ends, x)
    return jnp.take_along_axis(values, targets[:, None], 1)[:, 0] - jax.nn.logsumexp(values, 1)


def alternatives(ends: Transformer, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    values = jax.nn.log_softmax(logits(ends, x))
    return jax.lax.top_k(values, min(MAX_ALTERNATIVES, values.shape[1]))


def divergence(ends: Transformer, old: jax.Array, new: jax.Array) -> jax.Array:
    """[T] KL(old ‖ new) of the next token's distribution, from two outputs of the last block."""
    p, q = (jax.nn.log_softmax(logits(ends, x)) for x in (old, new))
    return jnp.sum(jnp.exp(p) * (p - q), 1)
