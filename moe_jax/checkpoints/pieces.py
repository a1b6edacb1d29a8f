"""Reads some weights or one expert of a checkpoint, and leaves the rest on disk."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_jax.checkpoints.loading import planned
from moe_jax.checkpoints.published import Published
from moe_jax.checkpoints.tensors import Stored, read_into
from moe_jax.experts import ExpertParams
from moe_jax.int8 import held_as
from moe_jax.trees import named_leaves


def expert_names(layer: int) -> list[str]:
    return [f"blocks.{layer}.ffn.experts.{name}" for name in ExpertParams._fields]


def one_after_another(file: Path, shapes: list[tuple], offset: int = 0) -> tuple[Stored, ...]:
    """The places of arrays with these shapes and dtypes."""
    places = []
    for shape, dtype in shapes:
        places.append(Stored(file, offset, shape, dtype))
        offset = places[-1].end
    return tuple(places)


def read_matrices(places: Any, dtype: Any) -> Any:
    matrices = [np.empty(held_as(stored, dtype).shape, dtype) for stored in places]
    for matrix, stored in zip(matrices, places, strict=True):
        read_into(matrix, stored)
    return ExpertParams._make(matrices)


class Pieces:
    """Of a run or a published checkpoint, as `load` would hold them for that `dtype`.

    Attributes:
        model: the whole of it, as shapes.
        shapes: the same, by name.
    """

    def __init__(self, checkpoint: Any, dtype: Any = None) -> None:
        self.checkpoint = checkpoint
        self.model = planned(checkpoint, dtype, jax.sharding.get_mesh())
        self.shapes, self.dtype = named_leaves(self.model), self.model.embedding.dtype
        self._places = checkpoint.locate(self.model) if isinstance(checkpoint, Published) else None

    @property
    def dense_names(self) -> list[str]:
        """Of the weights that inference uses beside the routed experts."""
        return [n for n in self.shapes if ".experts." not in n and not n.endswith("log_noise")]

    @property
    def expert_shapes(self) -> list[tuple]:
        """The shape and dtype of an expert's gate, up and down."""
        names = expert_names(self.checkpoint.model.moe_layers[0])
        return [(self.shapes[name].shape[1:], self.dtype) for name in names]

    def weights(self, names: Iterable[str]) -> dict[str, jax.Array]:
        read, like = self.checkpoint.read, {name: self.shapes[name] for name in names}
        return read(like, self._places) if self._places else read(like)

    def places(self, layer: int, expert: int) -> tuple[Stored, ...]:
        """Of a published checkpoint's expert."""
        assert self._places
        return tuple(self._places[name][expert] for name in expert_names(layer))

    def experts(self, layer: int, numbers: Any) -> Any:
        """Yields each of those experts' matrices. A run's are read a layer at a time."""
        if self._places:
            return (read_matrices(self.places(layer, expert), self.dtype) for expert in numbers)
        names = expert_names(layer)
        stacks = jax.device_get(self.weights(names))
        return (ExpertParams._make(stacks[name][expert] for name in names) for expert in numbers)
