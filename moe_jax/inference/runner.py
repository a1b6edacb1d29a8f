"""The compiled side of the engine: T tokens through the model, with its mixers' state.

A few blocks make a *stage*, which is a call of its own. Stages that are alike share one small
program, so compiling takes no longer for a deep model than for a shallow one.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Concatenate, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_jax.errors import require
from moe_jax.inference import programs
from moe_jax.inference.programs import Context, Following, Layer
from moe_jax.inference.steering import Steering
from moe_jax.kernels.backends import target_platform
from moe_jax.model import Transformer
from moe_jax.model.mixers import Places, Room, State, StateSpec
from moe_jax.offload.cache import ExpertCache
from moe_jax.offload.prefetch import Step
from moe_jax.parallel.memory import check_room
from moe_jax.parallel.mesh import devices_of, mesh_of, only_on_mesh
from moe_jax.routing import Routing
from moe_jax.routing.record import stack_layers
from moe_jax.trees import Array, PyTree, with_leaves

STAGE_BLOCKS = 4  # More would compile longer, and fewer would spend more time between calls.

Stage = Callable[[list[State], jax.Array, Context], tuple[jax.Array, list[State], list[Routing]]]

_allocate = jax.jit(StateSpec.allocate, static_argnums=range(4))
_copy_page = jax.jit(programs.copy_page, donate_argnums=0)
_stack_layers = jax.jit(stack_layers)
_take_tokens = jax.jit(programs.take_tokens)


class Batch(NamedTuple):
    """A step's T tokens, on the host."""

    tokens: np.ndarray
    places: Places
    top_k: np.ndarray  # 0 for padding.
    steering: Steering | None


@functools.cache
def _compiled(function: Callable, structure: PyTree, donate: tuple[int, ...]) -> Callable:
    def traced(leaves: list[jax.Array], *arguments: object) -> object:
        return function(structure.unflatten(leaves), *arguments)

    return jax.jit(traced, donate_argnums=donate)


def _on_mesh[**Arguments, Result](
    mesh: Mesh | None, function: Callable[Arguments, Result]
) -> Callable[Arguments, Result]:
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        with only_on_mesh(mesh):
            return function(*arguments, **named)

    return call


def _bind[Tree, **Arguments, Result](
    function: Callable[Concatenate[Tree, Arguments], Result], module: Tree, *donate: int
) -> Callable[Arguments, Result]:
    """`function(module, ...)`, compiled. Flattening the module for each call would be slow."""
    leaves, structure = jax.tree.flatten(module)
    return functools.partial(_compiled(function, structure, donate), leaves)


class Runner:
    """Runs batches through a model.

    Args:
        model: what to run, on the device or the mesh that it lies on.
        room: for its sequences' state.
        records: whether to return each MoE layer's routing.
        keeps_inputs: whether that has the routers' inputs.
        steers: whether batches come with a `Steering`.
        experts: the cache that has the model's experts, if it has none itself.
    """

    def __init__(
        self,
        model: Transformer,
        room: Room,
        *,
        records: bool,
        keeps_inputs: bool,
        steers: bool,
        experts: ExpertCache | None,
    ) -> None:
        require(
            type(model).__call__ is Transformer.__call__,
            f"{type(model).__name__} overrides __call__, which inference never calls; "
            "override embed or unembed",
        )
        ends = model.without_blocks()
        self.mesh = mesh = mesh_of(model.embedding)
        self._begin = _bind(programs.begin, ends)
        self.logits = _on_mesh(mesh, _bind(programs.logits, ends))
        self.log_probs = _on_mesh(mesh, _bind(programs.log_probs, ends))
        self.top_logprobs = _on_mesh(mesh, _bind(programs.top_logprobs, ends))
        self.divergence = _on_mesh(mesh, _bind(programs.divergence, ends))
        self.is_on_host = target_platform() == "cpu"
        self._model = model
        self._moe_layers = list(model.moe_layers)
        self._experts = experts
        self._steers = steers
        self._records = records
        self._keeps_inputs = keeps_inputs
        self._stage_size = 1 if experts else STAGE_BLOCKS
        firsts = range(0, len(model.blocks), self._stage_size)
        self._stages = [self._stage(first) for first in firsts]
        states = self._allocate_states(room)
        self._states = [states[first : first + self._stage_size] for first in firsts]

    def _allocate_states(self, room: Room) -> list[State]:
        model = self._model
        specs = [block.mixer.state_spec for block in model.blocks]
        dtype = model.config.dtype
        with only_on_mesh(self.mesh):
            if not self.is_on_host:  # On a CPU, a page costs no memory until it is used.
                needed = sum(spec.bytes_per_device(room, dtype) for spec in specs)
                device = devices_of(self.mesh)[0]
                check_room(device, needed, "the KV cache", "; a server's is set by --kv_memory")
            return [_allocate(spec, room, dtype, model.moe.backend) for spec in specs]

    def put[Tree](self, tree: Tree) -> Tree:
        """Copies arrays to each of the model's devices."""
        with only_on_mesh(self.mesh):
            return jax.device_put(tree, self.mesh and NamedSharding(self.mesh, PartitionSpec()))

    def _layer(self, index: int) -> Layer:
        block = self._model.blocks[index]
        if not (self._steers and index in self._moe_layers):
            return Layer(block)
        return Layer(block, self.put(jnp.int32(self._moe_layers.index(index))))

    def _stage(self, first: int) -> Stage:
        if self._experts and first in self._moe_layers:
            return self._stage_through_cache(self._experts, first)
        end = min(first + self._stage_size, len(self._model.blocks))
        layers = [self._layer(index) for index in range(first, end)]
        return _bind(programs.stage if self._records else programs.stage_without_records, layers, 1)

    def _stage_through_cache(self, experts: ExpertCache, index: int) -> Stage:
        """One MoE block, between whose two steps the host finds its experts."""
        number = self._moe_layers.index(index)
        next_index = self._moe_layers[(number + 1) % len(self._moe_layers)]
        following = Following(
            self._model.blocks[next_index].ffn_norm, self._model.moe_layers[next_index].router
        )
        layer = self._layer(index)
        until_routed = _bind(programs.until_routed, (layer, following), 1)
        after_routed = _bind(programs.after_routed, layer)

        def run(
            states: list[State], x: jax.Array, context: Context
        ) -> tuple[jax.Array, list[State], list[Routing]]:
            routed = until_routed(states[0], x, context)
            routed.ahead.copy_to_host_async()
            provider, slots = experts.provide(number, np.asarray(routed.needed))
            experts.prefetch(number + 1, np.asarray(routed.ahead))
            x, computed = after_routed(routed.x, routed.routing, provider, slots, context)
            return x, [routed.state], [routed.routing._replace(computed=computed)]

        return run

    def rebind(self, number: int) -> None:
        """Takes the arrays that the MoE layer of that number now has."""
        index = self._moe_layers[number] // self._stage_size
        self._stages[index] = self._stage(index * self._stage_size)

    def copy_page(self, source: int, target: int) -> None:
        with only_on_mesh(self.mesh):
            self._states = _copy_page(self._states, np.int32(source), np.int32(target))

    def take_tokens(self, x: jax.Array, places: np.ndarray) -> Array:
        """x[:, places]"""
        if self.is_on_host:  # This compiles nothing.
            return np.asarray(x)[:, places]
        with only_on_mesh(self.mesh):
            return _take_tokens(x, places)

    def fetch(self, records: list[Routing]) -> list[Routing]:
        """Brings all layers' experts, gates and norms to the host at once. The rest stays."""
        if self.is_on_host or not records:
            return records
        small = [record._replace(inputs=None, losses={}, metrics={}) for record in records]
        with only_on_mesh(self.mesh):
            stacked = jax.device_get(_stack_layers(small))
        layers = (with_leaves(stacked, own) for own in zip(*jax.tree.leaves(stacked), strict=True))
        return [
            record._replace(experts=own.experts, gates=own.gates, computed=own.computed)
            for record, own in zip(records, layers, strict=True)
        ]

    def _context(self, batch: Batch) -> tuple[jax.Array, Context]:
        steering = batch.steering
        by_token = () if steering is None else (steering.tenants, steering.in_rollout)
        x, mask, places, (top_k, by_token) = self._begin(
            batch.tokens, batch.places, (batch.top_k[None], by_token)
        )
        if steering is not None:
            steering = Steering(steering.tables, *by_token)
        return x, Context(places, mask, top_k, steering)

    def run(self, batch: Batch) -> tuple[jax.Array, list[Routing]]:
        """The last block's output [1, T, D], and each MoE layer's routing if it is recorded."""
        records = []
        with only_on_mesh(self.mesh), contextlib.ExitStack() as stack:
            x, context = self._context(batch)
            if self._experts:
                rows = np.asarray(batch.places.sequences)
                positions = np.asarray(batch.places.positions)
                stack.enter_context(
                    self._experts.step(Step(batch.tokens, rows, positions, batch.top_k))
                )
            for index, stage in enumerate(self._stages):
                x, self._states[index], own = stage(self._states[index], x, context)
                records += own if self._keeps_inputs else [r._replace(inputs=None) for r in own]
            if self._experts:  # It may reuse the last layer's slots as soon as it is asked again.
                x.block_until_ready()
        return x, records
