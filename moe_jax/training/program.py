"""A run's compiled functions, with its state and batches placed on a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.loading import planned
from moe_jax.config import Config
from moe_jax.data import Batch, read_batch
from moe_jax.model import Transformer
from moe_jax.parallel.memory import check_fits
from moe_jax.parallel.sharding import TOKEN_AXES, AnyMesh, placed
from moe_jax.registry import BALANCE_LOSSES, EXPERTS, ROUTERS
from moe_jax.training.knobs import Knobs, split_knobs, with_knobs
from moe_jax.training.loss import batch_losses
from moe_jax.training.optimizer import ByGroup
from moe_jax.training.step import (
    Totals,
    TrainState,
    init_state,
    new_model,
    scans_layers,
    train_step,
)
from moe_jax.training.trainable import trainable
from moe_jax.trees import with_leaves


@dataclasses.dataclass(frozen=True)
class OwnParts:
    """What a caller of `train` gives in place of what the config would build.

    Attributes:
        model: a model that the config does not describe, as shapes.
        optimizer: any of Optax's.
    """

    model: Transformer | None = None
    optimizer: optax.GradientTransformation | None = None


_NO_OWN_PARTS = OwnParts()


class _Compiled(NamedTuple):
    shapes: TrainState
    init: jax.stages.Wrapped  # (source or None, seed)
    step: jax.stages.Wrapped  # (knobs, state, batch)
    losses: jax.stages.Wrapped  # (model, batch)


def _first_state(
    config: Config, own: OwnParts, source: Transformer | None, seed: jax.Array
) -> TrainState:
    if own.model is None:
        return init_state(config, new_model(config, source, seed), own.optimizer)
    # A copy, since the first step consumes the state and the caller keeps its model.
    pairs = zip(jax.tree.leaves(source), jax.tree.leaves(own.model), strict=True)
    model = with_leaves(own.model, (jnp.array(leaf, like.dtype) for leaf, like in pairs))
    return init_state(config, model, own.optimizer)


def state_shapes(config: Config, mesh: AnyMesh, own: OwnParts = _NO_OWN_PARTS) -> TrainState:
    """A run's state as shapes with their shardings. The mesh may be abstract."""
    shapes = jax.eval_shape(functools.partial(_first_state, config, own), own.model, 0)
    return placed(shapes, mesh, config.mesh.shard_over_data)


def gradient_shapes(config: Config, model: Transformer, mesh: AnyMesh) -> nnx.State:
    shapes = jax.eval_shape(functools.partial(trainable, config.finetune), model)
    return placed(shapes, mesh, config.mesh.shard_over_data)


@functools.lru_cache(64)
def _compiled(config: Config, mesh: Mesh, own: OwnParts, _registered: tuple) -> _Compiled:
    """`_registered` is what the config's names stand for, which a notebook may define anew."""

    def step(knobs: Knobs, state: TrainState, batch: Batch) -> tuple[TrainState, Totals, ByGroup]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return train_step(with_knobs(config, knobs), state, batch, own.optimizer)

    def losses(model: Transformer, batch: Batch) -> tuple[jax.Array, jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            own, _ = batch_losses(model, batch, scan_layers=scans_layers(config))
            return own.by_row, jnp.asarray(batch.lengths)

    by_row = NamedSharding(mesh, PartitionSpec(TOKEN_AXES))
    whole = NamedSharding(mesh, PartitionSpec())
    shapes = state_shapes(config, mesh, own)
    state = jax.tree.map(lambda leaf: leaf.sharding, shapes)
    return _Compiled(
        shapes,
        jax.jit(functools.partial(_first_state, config, own), out_shardings=state),
        jax.jit(
            step,
            in_shardings=(whole, state, by_row),
            out_shardings=(state, whole, whole),
            donate_argnums=1,
        ),
        jax.jit(losses, out_shardings=whole),
    )


class Program:
    """Nothing is compiled or allocated until it is used, and runs that differ only in their knobs
    share what is compiled. So the state's model has default knobs in its own config.

    Attributes:
        shapes: the `TrainState` as shapes with their shardings.
        losses: (model, batch) -> each row's summed loss and length, on every process.
    """

    def __init__(self, config: Config, mesh: Mesh, own: OwnParts = _NO_OWN_PARTS) -> None:
        self._config, self._knobs = split_knobs(config)
        self._mesh = mesh
        self._by_row = NamedSharding(mesh, PartitionSpec(TOKEN_AXES))
        moe = config.moe
        registered = (ROUTERS[moe.router], BALANCE_LOSSES[moe.balance_loss], EXPERTS[moe.expert])
        self._compiled = _compiled(self._config, mesh, own, registered)
        self.shapes = self._compiled.shapes
        self.losses = self._compiled.losses

    @functools.cached_property
    def gradient_shapes(self) -> nnx.State:
        return gradient_shapes(self._config, self.shapes.model, self._mesh)

    def init(self, source: Checkpoint | None = None) -> TrainState:
        """A new state, random or from a checkpoint. Each device makes or reads only its part."""
        over_data = self._config.mesh.shard_over_data
        model = source.read(planned(source, None, self._mesh, over_data)) if source else None
        return self._compiled.init(model, self._knobs["seed"])

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Totals, ByGroup]:
        """`train_step`. It consumes the state."""
        return self._compiled.step(self._knobs, state, batch)

    def trace_step(self) -> jax.stages.Traced:
        """The step, to lower and compile ahead of its first call."""
        data = self._config.data
        shapes = ((data.batch_size, data.seq_len + 1), (data.batch_size,))
        batch = Batch._make(
            jax.ShapeDtypeStruct(s, jnp.int32, sharding=self._by_row) for s in shapes
        )
        return self._compiled.step.trace(self._knobs, self.shapes, batch)

    def batch(self, row: Callable[[int], Batch], first: int, size: int) -> Batch:
        """Rows `first` to `first + size` on the mesh. A process reads only those of its devices."""

        @functools.cache
        def read(rows: range) -> Batch:
            return read_batch(map(row, rows))

        def place(field: str, *shape: int) -> jax.Array:
            def part(index: tuple[slice, ...] | None) -> np.ndarray:
                assert index
                return getattr(read(range(first, first + size)[index[0]]), field)

            return jax.make_array_from_callback(shape, self._by_row, part)

        return Batch(place("tokens", size, self._config.data.seq_len + 1), place("lengths", size))

    def compile_step(self) -> None:
        """Refuses a step whose activations, as the compiler has laid them out, do not fit."""
        usage = self.trace_step().lower().compile().memory_analysis()
        advice = "; try model.remat=true, or more optimizer.microbatches"
        temporaries = usage.temp_size_in_bytes if usage else 0
        check_fits(self.shapes, "to train on this batch", advice, temporaries)

    def check_memory(self) -> None:
        """Refuses a model whose state and gradients alone do not fit. It compiles nothing."""
        check_fits((self.shapes, self.gradient_shapes), "to train")
