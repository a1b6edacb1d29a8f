"""A run's compiled functions, with its state and batches placed on a mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_jax.checkpoints.loading import Checkpoint, planned
from moe_jax.config import Config
from moe_jax.data import Batch, read_batch
from moe_jax.model import Transformer
from moe_jax.parallel.memory import check_fits
from moe_jax.parallel.sharding import TOKEN_AXES, parameter_shardings
from moe_jax.training.step import TrainState, init_state, row_losses, train_step


def _held_out_losses(model: Transformer, batch: Batch) -> tuple[jax.Array, jax.Array]:
    return row_losses(model, batch)[0], batch.lengths


class Program:
    """Nothing is compiled or allocated until one of these is called.

    Attributes:
        shapes: the `TrainState` as shapes with their shardings.
        init: () -> a new state, of which each device makes only its own part.
        step: `train_step` of (state, batch). It consumes the state.
        losses: (model, batch) -> each row's summed loss and length, on every process.
    """

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self._config, self._mesh = config, mesh
        self._rows = NamedSharding(mesh, PartitionSpec(TOKEN_AXES))
        whole = NamedSharding(mesh, PartitionSpec())
        init = jax.jit(init_state, static_argnums=0)
        shapes = init.eval_shape(config)
        state = parameter_shardings(shapes, mesh, config.mesh.shard_over_data)
        self.shapes = jax.tree.map(
            lambda leaf, where: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where),
            *(shapes, state),
        )
        self.init = jax.jit(functools.partial(init, config), out_shardings=state)
        self.step = jax.jit(
            self._on_mesh(functools.partial(train_step, config)),
            in_shardings=(state, self._rows),
            out_shardings=(state, whole, whole),
            donate_argnums=0,
        )
        self.losses = jax.jit(self._on_mesh(_held_out_losses), out_shardings=whole)

    def _on_mesh(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def traced(*args: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):
                return function(*args)

        return traced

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

    def init_from(self, source: Checkpoint) -> TrainState:
        """A new state that starts from a checkpoint, of which each device reads its own part."""
        over_data = self._config.mesh.shard_over_data
        return self.init(source.read(planned(source, None, self._mesh, over_data)))
