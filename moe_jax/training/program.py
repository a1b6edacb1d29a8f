"""A run's compiled functions, with its state and batches placed on a mesh."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_jax.checkpoints.loading import Checkpoint, planned
from moe_jax.config import Config
from moe_jax.data import Batch, read_batch
from moe_jax.model import Transformer
from moe_jax.parallel.memory import check_fits
from moe_jax.parallel.sharding import TOKEN_AXES, placed
from moe_jax.training.knobs import Knobs, split_knobs, with_knobs
from moe_jax.training.step import TrainState, init_state, row_losses, train_step


def _held_out_losses(model: Transformer, batch: Batch) -> tuple[jax.Array, jax.Array]:
    return row_losses(model, batch)[0], batch.lengths


class _Compiled(NamedTuple):
    shapes: TrainState
    init: Any  # (source or None, seed)
    step: Any  # (knobs, state, batch)
    losses: Any


@functools.lru_cache(64)
def _compiled(config: Config, mesh: Mesh) -> _Compiled:
    def on_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
        def traced(*args: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return function(*args)

        return traced

    def step(knobs: Knobs, state: TrainState, batch: Batch) -> Any:
        return train_step(with_knobs(config, knobs), state, batch)

    rows, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([TOKEN_AXES], []))
    shapes = state_shapes(config, mesh)
    state = jax.tree.map(lambda leaf: leaf.sharding, shapes)
    return _Compiled(
        shapes,
        jax.jit(functools.partial(init_state, config), out_shardings=state),
        jax.jit(
            on_mesh(step),
            in_shardings=(whole, state, rows),
            out_shardings=(state, whole, whole),
            donate_argnums=1,
        ),
        jax.jit(on_mesh(_held_out_losses), out_shardings=whole),
    )


def state_shapes(config: Config, mesh: Any) -> TrainState:
    """A run's state as shapes with their shardings. The mesh may be abstract."""
    return placed(jax.eval_shape(lambda: init_state(config)), mesh, config.mesh.shard_over_data)


class Program:
    """Nothing is compiled or allocated until it is used, and runs that differ only in their knobs
    share what is compiled. So the state's model has default knobs in its own config.

    Attributes:
        shapes: the `TrainState` as shapes with their shardings.
        losses: (model, batch) -> each row's summed loss and length, on every process.
    """

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self._config, self._knobs = split_knobs(config)
        self._mesh, self._rows = mesh, NamedSharding(mesh, PartitionSpec(TOKEN_AXES))
        self._compiled = _compiled(self._config, mesh)
        self.shapes, self.losses = self._compiled.shapes, self._compiled.losses

    def init(self, source: Checkpoint | None = None) -> TrainState:
        """A new state, random or from a checkpoint. Each device makes or reads only its part."""
        over_data = self._config.mesh.shard_over_data
        model = source.read(planned(source, None, self._mesh, over_data)) if source else None
        return self._compiled.init(model, self._knobs["seed"])

    def step(self, state: TrainState, batch: Batch) -> Any:
        """`train_step`. It consumes the state."""
        return self._compiled.step(self._knobs, state, batch)

    def trace_step(self, state: TrainState, batch: Batch) -> Any:
        """The step, to lower and compile ahead of its first call."""
        return self._compiled.step.trace(self._knobs, state, batch)

    def batch(self, row: Callable[[int], Any], first: int, size: int) -> Batch:
        """Rows `first` to `first + size` on the mesh. A process reads only those of its devices."""

        @functools.cache
        def read(rows: range) -> Batch:
            return read_batch(map(row, rows))

        def place(field: int, *shape: int) -> jax.Array:
            def part(index: Any) -> np.ndarray:
                return read(range(first, first + size)[index[0]])[field]

            return jax.make_array_from_callback(shape, self._rows, part)

        return Batch(place(0, size, self._config.data.seq_len + 1), place(1, size))

    def check_memory(self) -> None:
        gradients = self.shapes.moments.mu  # They are as large as one moment.
        check_fits((self.shapes, gradients), "to train")
