"""The functions that the engine compiles, each for T tokens. The first argument is its module.

They only call the model's own steps.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from moe_jax.experts.placement import Placement
from moe_jax.experts.provider import Provider
from moe_jax.inference.steering import Steering
from moe_jax.model import Block, Router, Transformer
from moe_jax.model.layers import RMSNorm
from moe_jax.model.mixers import Places, State
from moe_jax.model.mixers.state import placed_state
from moe_jax.parallel.sharding import replicated
from moe_jax.routing import Controls, Routing
from moe_jax.routing.record import Computed
from moe_jax.trees import Array, PyTree

MAX_TOP_LOGPROBS = 20
SCORED_AT_ONCE = 512  # Tokens whose logits are held together.

# What sums up a whole step, and would cost the engine time to compute.
_STATISTICS: dict[str, PyTree] = dict.fromkeys(("load", "dropped", "balance_loss", "z_loss"))


class Context(NamedTuple):
    """What all blocks share in a step."""

    places: Places
    mask: jax.Array  # [1, T]
    top_k: jax.Array  # [1, T]
    steering: Steering | None

    def controls(self, number: jax.Array | None) -> Controls:
        if self.steering is None or number is None:
            return Controls(top_k=self.top_k)
        return self.steering.controls(number, self.top_k)

    def placement(self, number: jax.Array | None) -> Placement | None:
        return None if self.steering is None or number is None else self.steering.placement(number)


class Layer(NamedTuple):
    block: Block
    number: jax.Array | None = None  # Among the MoE layers, if it is steered.


class Following(NamedTuple):
    """The next MoE layer's norm and router, by which the expert cache looks ahead."""

    norm: RMSNorm
    router: Router


def _for_observers(routing: Routing) -> Routing:
    """Without the batch's axis of one, and without the step's statistics."""
    assert routing.inputs is not None
    return routing._replace(
        experts=routing.experts[0], gates=routing.gates[0], inputs=routing.inputs[0], **_STATISTICS
    )


def begin(
    ends: Transformer, tokens: Array, places: Places, others: PyTree
) -> tuple[jax.Array, jax.Array, Places, PyTree]:
    """The first block's input and the mask. The rest comes back on the device, which is faster
    than `device_put`."""
    mask = jnp.asarray(places.sequences)[None] >= 0
    x = ends.embed(jnp.asarray(tokens)[None])
    x = jnp.where(mask[..., None], x, 0)  # The CPU kernels skip zeros.
    return replicated((x, mask, places, others))


def stage(
    layers: list[Layer], states: list[State], x: jax.Array, context: Context
) -> tuple[jax.Array, list[State], list[Routing]]:
    """Some whole blocks in turn."""
    new_states = []
    records = []
    for (block, number), state in zip(layers, states, strict=True):
        x, new_state, routing = block(
            x,
            (state, context.places),
            context.placement(number),
            mask=context.mask,
            controls=context.controls(number),
        )
        assert new_state is not None
        new_states.append(placed_state(new_state))
        if routing is not None:
            records.append(_for_observers(routing))
    return x, new_states, records


def stage_without_records(
    layers: list[Layer], states: list[State], x: jax.Array, context: Context
) -> tuple[jax.Array, list[State], list[Routing]]:
    x, states, _ = stage(layers, states, x, context)
    return x, states, []


class Routed(NamedTuple):
    """An MoE block that has stopped between its two steps, for the host to find its experts."""

    x: jax.Array
    state: State
    routing: Routing
    needed: jax.Array  # [T, slots] the experts that will compute
    ahead: jax.Array  # [T, E] the next router's logits for this hidden state


def until_routed(
    modules: tuple[Layer, Following], state: State, x: jax.Array, context: Context
) -> Routed:
    (block, number), following = modules
    controls = context.controls(number)
    x, new_state, record = block.route(
        x, (state, context.places), mask=context.mask, controls=controls
    )
    assert record is not None
    assert new_state is not None
    routing = _for_observers(record)
    placement = context.placement(number) or Placement()
    needed = placement.assign(routing.experts, routing.gates).experts
    if placement.candidate is not None:
        needed = needed[:, :-1]
    ahead = following.router.logits(following.norm(x).astype(jnp.float32))[0]
    return Routed(x, placed_state(new_state), routing, needed, ahead)


def after_routed(
    layer: Layer, x: jax.Array, routing: Routing, provider: Provider, slots: Array, context: Context
) -> tuple[jax.Array, Computed | None]:
    """The rest of that block, with its experts at `slots` of a cache's provider."""
    block, number = layer
    assert routing.inputs is not None
    placement = dataclasses.replace(context.placement(number) or Placement(), slots=slots)
    routing = routing._replace(
        experts=routing.experts[None], gates=routing.gates[None], inputs=routing.inputs[None]
    )
    x, _, record = block.combine(x, routing, context.mask, placement, provider)
    assert record is not None
    return x, record.computed


def copy_page(states: list[list[State]], source: Array, target: Array) -> list[list[State]]:
    return [[placed_state(state.copy_page(source, target)) for state in own] for own in states]


def take_tokens(x: jax.Array, places: Array) -> jax.Array:
    return replicated(x[:, places])


def logits(ends: Transformer, x: Array) -> jax.Array:
    return replicated(ends.unembed(jnp.asarray(x))[0])


def _in_parts[Result](function: Callable[..., Result], *by_token: Array) -> Result:
    """`function` of arrays [1, T, ...], a few tokens at a time. Its results are [T, ...]."""
    tokens = by_token[0].shape[1]
    if tokens <= SCORED_AT_ONCE or tokens % SCORED_AT_ONCE:
        return function(*by_token)
    parts = [array.reshape(-1, 1, SCORED_AT_ONCE, *array.shape[2:]) for array in by_token]
    results = jax.lax.map(lambda part: function(*part), parts)
    return jax.tree.map(lambda result: result.reshape(tokens, *result.shape[2:]), results)


def log_probs(ends: Transformer, x: jax.Array, targets: Array) -> jax.Array:
    def score(x: jax.Array, targets: jax.Array) -> jax.Array:
        values = logits(ends, x)
        return jnp.take_along_axis(values, targets.T, 1)[:, 0] - jax.nn.logsumexp(values, 1)

    return _in_parts(score, x, targets[None])


def top_logprobs(ends: Transformer, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    def best(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        values = jax.nn.log_softmax(logits(ends, x))
        return jax.lax.top_k(values, min(MAX_TOP_LOGPROBS, values.shape[1]))

    return _in_parts(best, x)


def divergence(ends: Transformer, old: jax.Array, new: jax.Array) -> jax.Array:
    """[T] KL(old ‖ new) of the next token's distribution, from two outputs of the last block."""

    def kl(old: jax.Array, new: jax.Array) -> jax.Array:
        p = jax.nn.log_softmax(logits(ends, old))
        q = jax.nn.log_softmax(logits(ends, new))
        return jnp.sum(jnp.exp(p) * (p - q), 1)

    return _in_parts(kl, old, new)
