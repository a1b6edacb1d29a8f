"""The engine's and training's programs, traced for a mesh from shapes alone."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from targets import tracing_for

from moe_jax.checkpoints.dtypes import held_in
from moe_jax.experts import ExpertParams
from moe_jax.experts.forms import expert_form
from moe_jax.experts.placement import Placement
from moe_jax.inference import device_sampler, programs
from moe_jax.inference.pool import pages_for
from moe_jax.inference.runner import STAGE_BLOCKS
from moe_jax.inference.shapes import Shapes
from moe_jax.inference.steering import Steering, neutral_tables
from moe_jax.model import model_shapes
from moe_jax.model.mixers import Places, Room, Runs
from moe_jax.operations.health import MAX_NEIGHBOURS
from moe_jax.parallel.placement import place_experts, slots_of
from moe_jax.parallel.sharding import as_used, head_axes
from moe_jax.trees import shapes_of

MAX_BATCH = 16
MAX_LENGTH = 32768
CACHE_PAGES = 1024


class Step(NamedTuple):
    """One step of the engine."""

    tokens: int
    sequences: int
    context: int  # The length of each sequence after it.
    dtype: str = "bfloat16"
    backend: str = "auto"
    is_served: bool = False  # With health checks and routing records, as a server has them.


class Programs(NamedTuple):
    """A step runs `stage` once for every STAGE_BLOCKS layers, and then `ending`."""

    model: object
    stage: jax.stages.Traced
    ending: list[jax.stages.Traced]


def on_each_device(tree, mesh):
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda leaf: leaf.update(sharding=whole), shapes_of(tree))


def stage_model(config, step, mesh):
    """The first layers of a model, as the engine holds them. The last stands for any later one
    without a window."""
    activations = "float32" if step.dtype == "float32" else "bfloat16"
    full = sorted({min(layer, STAGE_BLOCKS - 1) for layer in config.model.full_attention_layers})
    delta = [layer for layer in config.model.delta.layers if layer < STAGE_BLOCKS]
    sizes = dataclasses.replace(
        config.model,
        num_layers=STAGE_BLOCKS,
        dtype=activations,
        dense_layers=(),
        full_attention_layers=full,
        delta=dataclasses.replace(config.model.delta, layers=delta),
    )
    moe = dataclasses.replace(config.moe, backend=step.backend)
    model = held_in(model_shapes(sizes, moe), step.dtype)
    if mesh.size > 1:
        slots = slots_of(place_experts(moe.num_experts, mesh.size), moe.num_experts)
        for layer in model.moe_layers.values():
            layer.experts.spread(layer.experts.params, shapes_of(slots))
    return as_used(model, mesh)


def engine_programs(config, step, mesh):
    def integers(*shape):
        return np.zeros(shape, np.int32)

    size = step.tokens
    with tracing_for(mesh):
        model = stage_model(config, step, mesh)
        dtype = model.config.dtype
        is_static = any(block.mixer.reads_whole_table(dtype) for block in model.blocks)
        widths = Shapes(MAX_BATCH, size, pages_for(MAX_LENGTH), is_static).widths
        width = next(width for width in widths if width >= pages_for(step.context))
        table = integers(MAX_BATCH, width)
        runs = Runs(*integers(4, min(size, MAX_BATCH)))
        places = Places(integers(size), integers(size), table, table, runs)
        steering = None
        numbers = [None] * STAGE_BLOCKS
        if step.is_served:
            tables = neutral_tables(model, width=MAX_NEIGHBOURS)
            steering = Steering(tables, integers(size), np.zeros(size, bool))
            numbers = [on_each_device(integers(), mesh)] * STAGE_BLOCKS
        context = programs.Context(places, np.ones((1, size), bool), integers(1, size), steering)

        def state(block):
            spec = block.mixer.state_spec
            room = Room(CACHE_PAGES, CACHE_PAGES, 2 * MAX_BATCH)
            shapes = jax.eval_shape(lambda: spec.allocate(room, dtype, "xla"))
            if not spec.per_token:
                return on_each_device(shapes, mesh)
            by_head = NamedSharding(mesh, head_axes(mesh, spec.per_token[0][0]))
            return jax.tree.map(lambda leaf: leaf.update(sharding=by_head), shapes)

        def hidden(tokens):
            return on_each_device(
                jax.ShapeDtypeStruct((1, tokens, model.config.d_model), dtype), mesh
            )

        function = programs.stage if step.is_served else programs.stage_without_records
        stage = jax.jit(function, donate_argnums=1).trace(
            list(map(programs.Layer, model.blocks, numbers, strict=True)),
            list(map(state, model.blocks)),
            hidden(size),
            on_each_device(context, mesh),
        )
        logits = jax.ShapeDtypeStruct((step.sequences, model.config.vocab_size), jnp.float32)
        rules = device_sampler.no_rules(step.sequences)
        ending = [
            jax.jit(programs.logits).trace(model.without_blocks(), hidden(step.sequences)),
            device_sampler.draw.trace(
                *on_each_device((logits, logits, rules), mesh), has_cuts=False
            ),
        ]
    return Programs(model, stage, ending)


def layer_in_pool(config, tokens, backend, held, mesh):
    """One layer's experts, among `held` in all."""
    moe = config.moe
    stacks = {
        name: jax.ShapeDtypeStruct((held, *shape), jnp.bfloat16)
        for name, shape in expert_form(moe).shapes(config.model.d_model, moe.d_expert).items()
    }
    x = jax.ShapeDtypeStruct((tokens, config.model.d_model), jnp.bfloat16)
    choices = [np.zeros((tokens, moe.top_k), dtype) for dtype in (np.int32, np.float32)]
    placement = Placement(slots=np.zeros((moe.num_experts, 1), np.int32))
    arguments = on_each_device((placement, ExpertParams(**stacks), x, *choices), mesh)
    with tracing_for(mesh):
        return jax.jit(Placement.apply, static_argnums=5).trace(*arguments, backend)
