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
from moe_jax.training.lora import Base, with_base
from moe_jax.training.loss import batch_losses, loss_mask
from moe_jax.training.optimizer import ByGroup
from moe_jax.training.step import (
    Totals,
    TrainState,
    init_state,
    new_adapters,
    new_model,
    scans_layers,
    train_step,
)
from moe_jax.training.trainable import trainable
from moe_jax.trees import named_leaves, with_leaves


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
    step: jax.stages.Wrapped  # (knobs, state, batch, base)
    losses: jax.stages.Wrapped  # (model, batch, base)


def _first_state(
    config: Config, own: OwnParts, source: Transformer | None, seed: jax.Array
) -> TrainState:
    if config.finetune.is_lora:
        adapters = new_adapters(config, seed) if source is None else source
        return init_state(config, adapters, own.optimizer)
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

    def step(
        knobs: Knobs, state: TrainState, batch: Batch, base: Base
    ) -> tuple[TrainState, Totals, ByGroup]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return train_step(with_knobs(config, knobs), state, batch, own.optimizer, base)

    def losses(model: Transformer, batch: Batch, base: Base) -> tuple[jax.Array, jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            own, _ = batch_losses(with_base(model, base), batch, scan_layers=scans_layers(config))
            return own.by_row, loss_mask(batch).sum(1)

    by_row = NamedSharding(mesh, PartitionSpec(TOKEN_AXES))
    whole = NamedSharding(mesh, PartitionSpec())
    shapes = state_shapes(config, mesh, own)
    state = jax.tree.map(lambda leaf: leaf.sharding, shapes)
    return _Compiled(
        shapes,
        jax.jit(functools.partial(_first_state, config, own), out_shardings=state),
        jax.jit(
            step,
            in_shardings=(whole, state, by_row, None),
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
        base: a LoRA run's frozen weights, which are shapes until `read_base`. Otherwise empty.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        own: OwnParts = _NO_OWN_PARTS,
        source: Checkpoint | None = None,
    ) -> None:
        """`source` has the first weights if they are not random, or else the base for LoRA."""
        self._source = source
        self._config, self._knobs = split_knobs(config)
        self._mesh = mesh
        self._by_row = NamedSharding(mesh, PartitionSpec(TOKEN_AXES))
        moe = config.moe
        registered = (ROUTERS[moe.router], BALANCE_LOSSES[moe.balance_loss], EXPERTS[moe.expert])
        self._compiled = _compiled(self._config, mesh, own, registered)
        self.shapes = self._compiled.shapes
        self.base: Base = {}
        if config.finetune.is_lora:
            assert source
            dtype = None if config.finetune.base_dtype == "auto" else config.finetune.base_dtype
            self.base = named_leaves(planned(source, dtype, mesh, config.mesh.shard_over_data))

    @functools.cached_property
    def gradient_shapes(self) -> nnx.State:
        return gradient_shapes(self._config, self.shapes.model, self._mesh)

    def read_base(self) -> None:
        if self.base and self._source:
            self.base = self._source.read(self.base)

    def init(self) -> TrainState:
        """A new state, random or from the source. Each device makes or reads only its part."""
        source = self._source
        model = None
        if self.base:  # Drawn one by one, since hundreds of draws in one program compile slowly.
            model = new_adapters(self._config, np.int32(self._knobs["seed"]))
        elif source:
            model = source.read(
                planned(source, None, self._mesh, self._config.mesh.shard_over_data)
            )
        return self._compiled.init(model, self._knobs["seed"])

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Totals, ByGroup]:
        """`train_step`. It consumes the state."""
        return self._compiled.step(self._knobs, state, batch, self.base)

    def losses(self, model: Transformer, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Each row's summed loss and how many predictions that is of, on every process."""
        return self._compiled.losses(model, batch, self.base)

    def trace_step(self, row: Batch | None = None) -> jax.stages.Traced:
        """The step, to lower and compile ahead of its first call, for rows like this one."""
        data = self._config.data

        def in_batch(array: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (data.batch_size, *array.shape)
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=self._by_row)

        row = row or Batch(np.zeros(data.seq_len + 1, np.int32), np.zeros((), np.int32))
        batch = jax.tree.map(in_batch, row)
        return self._compiled.step.trace(self._knobs, self.shapes, batch, self.base)

    def batch(self, row: Callable[[int], Batch], first: int, size: int) -> Batch:
        """Rows `first` to `first + size` on the mesh. A process reads only those of its devices."""

        parts: dict[range, Batch] = {}

        def place(field: str, *shape: int) -> jax.Array:
            def part(index: tuple[slice, ...] | None) -> np.ndarray:
                assert index
                rows = range(first, first + size)[index[0]]
                if rows not in parts:
                    parts[rows] = read_batch(map(row, rows))
                return getattr(parts[rows], field)

            return jax.make_array_from_callback((size, *shape), self._by_row, part)

        length = self._config.data.seq_len
        batch = Batch(place("tokens", length + 1), place("lengths"))
        like = next(iter(parts.values()))._asdict()
        further = (field for field in Batch._field_defaults if like[field] is not None)
        return batch._replace(**{field: place(field, length) for field in further})

    def compile_step(self, row: Batch | None = None) -> None:
        """Refuses a step whose activations, as the compiler has laid them out, do not fit."""
        usage = self.trace_step(row).lower().compile().memory_analysis()
        advice = "; try model.remat=true, or more optimizer.microbatches"
        temporaries = usage.temp_size_in_bytes if usage else 0
        check_fits((self.shapes, self.base), "to train on this batch", advice, temporaries)

    def check_memory(self) -> None:
        """Refuses a model whose state and gradients alone do not fit. It compiles nothing."""
        check_fits((self.shapes, self.base, self.gradient_shapes), "to train")
