"""Sends tokens to their experts' shards and back, dropping none, inside `jax.shard_map`.

Tokens travel in rounds of a fixed size. The first has room for an even load and a margin; smaller
ones follow only while some shard still has tokens waiting. A token goes to a shard once, with all
of its slots there. Each of the N shards has T tokens, and sends up to C to each shard in a round.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from moe_jax.experts import xla
from moe_jax.experts.apply import backend_passes
from moe_jax.experts.params import Inputs
from moe_jax.experts.rows import as_bits, take_rows
from moe_jax.kernels.derivative import Passes
from moe_jax.kernels.varying import vary_like, varying_axes
from moe_jax.trees import PyTree

AXIS = "expert"
_MARGIN = 1.35


class Room(NamedTuple):
    """What one shard may send to another in one round."""

    tokens: int
    slots: int


class Round(NamedTuple):
    """Where one round puts this shard's tokens. An index past the end means "none"."""

    token: jax.Array  # [N, C] the token in each row of the buffer
    experts: jax.Array  # [N, C, K] its experts as the receiver numbers them, or -1
    row: jax.Array  # [T, K] the row of the buffer that each slot is in


def rooms(tokens: int, top_k: int, shards: int, local_experts: int) -> tuple[Room, Room]:
    """The size of the first round, and of each later one."""
    experts = shards * local_experts
    chosen = min(top_k, experts)
    misses = math.comb(experts - local_experts, chosen) / math.comb(experts, chosen)

    def room(share: float) -> Room:
        rows = min(tokens, math.ceil(share * tokens * (1 - misses)))
        return Room(rows, min(rows * top_k, max(top_k, math.ceil(share * tokens * top_k / shards))))

    return room(_MARGIN), room(_MARGIN / 2)


def slots_by_shard(experts: jax.Array, shards: int, local_experts: int) -> jax.Array:
    """[T, N] how many of each token's slots each shard holds."""
    return jnp.sum(experts[..., None] // local_experts == jnp.arange(shards)[None, None], axis=1)


def plan_round(
    experts: jax.Array, waiting: jax.Array, room: Room, local_experts: int
) -> tuple[Round, jax.Array]:
    """Takes, for each shard, the first tokens that fit. Returns the round and what still waits."""
    tokens, shards = waiting.shape
    place = jnp.cumsum(waiting > 0, axis=0) - 1
    goes = (waiting > 0) & (place < room.tokens) & (jnp.cumsum(waiting, axis=0) <= room.slots)
    shard = jnp.arange(shards)
    end = shards * room.tokens
    rows = jnp.where(goes, shard[None] * room.tokens + place, end)  # [T, N]

    own = jnp.broadcast_to(jnp.arange(tokens)[:, None], rows.shape)
    token = jnp.full(end, tokens).at[rows].set(own, mode="drop").reshape(shards, room.tokens)
    local = take_rows(experts, token) - local_experts * shard[:, None, None]
    is_there = (token < tokens)[..., None] & (local >= 0) & (local < local_experts)
    holds = experts[..., None] // local_experts == shard[None, None]  # [T, K, N]
    row = jnp.where(holds, rows[:, None], end).min(-1)
    return Round(token, jnp.where(is_there, local, -1), row), jnp.where(goes, 0, waiting)


def _swap(buffer: jax.Array) -> jax.Array:
    """Sends part n of [N · C, ...] to shard n, and takes what that shard sends in its place."""
    return lax.all_to_all(as_bits(buffer), AXIS, 0, 0, tiled=True).view(buffer.dtype)


def _send(values: jax.Array, plan: Round) -> jax.Array:
    return _swap(take_rows(values, plan.token.ravel()))


def _collect(values: jax.Array, plan: Round, dtype: DTypeLike) -> jax.Array:
    """Brings rows [N · C, D] home and sums them by token. Slots that share a row count it once."""
    top_k = plan.row.shape[1]
    earlier = jnp.tri(top_k, k=-1, dtype=bool)[None]
    repeated = (earlier & (plan.row[:, :, None] == plan.row[:, None])).any(-1)
    return take_rows(_swap(values), jnp.where(repeated, len(values), plan.row)).sum(1, dtype=dtype)


class _Received(NamedTuple):
    """What one round brought to this shard, and what its backend saved for the backward pass."""

    x: jax.Array
    gates: jax.Array
    experts: jax.Array
    saved: PyTree


class _Exchange(NamedTuple):
    """The passes of the whole exchange, around those of the backend that serves each round."""

    backend: str

    def _passes(self, room: Room) -> Passes:
        return backend_passes(self.backend, lax.axis_size(AXIS) * room.slots)

    def _forward_round(
        self, inputs: Inputs, plan: Round, room: Room, save: bool
    ) -> tuple[jax.Array, _Received]:
        x = _send(inputs.x, plan)
        gates = _send(inputs.gates, plan)
        experts = _swap(plan.experts.reshape(gates.shape))
        y, saved = self._passes(room).forward(Inputs(inputs.params, x, gates), experts, save)
        return y, _Received(x, gates, experts, saved)

    def _backward_round(
        self, inputs: Inputs, plan: Round, room: Room, received: _Received, dy: jax.Array
    ) -> Inputs:
        x, gates, experts, saved = received
        local = Inputs(inputs.params, x, gates)
        d_params, dx, d_gates = self._passes(room).backward(local, experts, saved, _send(dy, plan))
        slot = plan.row * gates.shape[1] + jnp.arange(gates.shape[1])[None]
        d_gates = take_rows(_swap(d_gates).ravel(), slot)
        return Inputs(d_params, _collect(dx, plan, gates.dtype), d_gates)

    def forward(
        self, inputs: Inputs, experts: jax.Array, save: bool
    ) -> tuple[jax.Array, _Received]:
        wide = inputs.gates.dtype

        def later_round(plan: Round, room: Room) -> jax.Array:
            return _collect(self._forward_round(inputs, plan, room, False)[0], plan, wide)

        plan, room, add_later_rounds = _schedule(inputs, experts)
        y, received = self._forward_round(inputs, plan, room, save)
        y = add_later_rounds(_collect(y, plan, wide), later_round)
        return y.astype(inputs.x.dtype), received

    def backward(
        self, inputs: Inputs, experts: jax.Array, received: _Received, dy: jax.Array
    ) -> Inputs:
        # How many rounds follow is not known in advance, so they saved nothing and are sent again.
        def later_round(plan: Round, room: Room) -> Inputs:
            _, received = self._forward_round(inputs, plan, room, True)
            return self._backward_round(inputs, plan, room, received, dy)

        plan, room, add_later_rounds = _schedule(inputs, experts)
        grads = add_later_rounds(
            self._backward_round(inputs, plan, room, received, dy), later_round
        )
        return grads._replace(x=grads.x.astype(dy.dtype))


def _schedule(inputs: Inputs, experts: jax.Array) -> tuple[Round, Room, Callable[..., PyTree]]:
    """The first round, its size, and a function that adds `run(plan, room)` for each later one."""
    shards = lax.axis_size(AXIS)
    local_experts = inputs.params.shape[0]
    first, later = rooms(len(experts), experts.shape[1], shards, local_experts)
    waiting = slots_by_shard(experts, shards, local_experts)
    plan, waiting = plan_round(experts, waiting, first, local_experts)

    def anyone_waits(waiting: jax.Array) -> jax.Array:
        return lax.pmax(waiting.max(), tuple(sorted(varying_axes(waiting)))) > 0

    def add_later_rounds[Tree](total: Tree, run: Callable[[Round, Room], Tree]) -> Tree:
        def step(carry: tuple) -> tuple:
            _, waiting, total = carry
            plan, waiting = plan_round(experts, waiting, later, local_experts)
            return anyone_waits(waiting), waiting, jax.tree.map(jnp.add, total, run(plan, later))

        start = anyone_waits(waiting), waiting, total
        with jax.named_scope("later_rounds"):
            *_, total = lax.while_loop(lambda carry: carry[0], step, start)
        return total

    return plan, first, add_later_rounds


def _plain(inputs: Inputs, experts: jax.Array) -> jax.Array:
    """The same result with every token sent to every shard, which JAX can differentiate itself."""
    gather = functools.partial(lax.all_gather, axis_name=AXIS, tiled=True)
    local = gather(experts) - vary_like(lax.axis_index(AXIS), experts) * inputs.params.shape[0]
    y = xla.plain(local.size, Inputs(inputs.params, gather(inputs.x), gather(inputs.gates)), local)
    return lax.psum_scatter(y, AXIS, tiled=True)


def exchange_passes(backend: str) -> Passes:
    """Passes over this shard's experts and tokens. Experts are numbered across all shards."""
    return Passes(_Exchange(backend).forward, _Exchange(backend).backward, _plain)
