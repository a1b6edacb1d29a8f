"""Reads one weight or one expert of a checkpoint, and leaves the rest on disk."""

from typing import Any

import numpy as np

from moe_jax.checkpoints.published import Published
from moe_jax.checkpoints.run_folder import SavedStep
from moe_jax.checkpoints.tensors import Stored, read_into
from moe_jax.experts import ExpertParams
from moe_jax.model import Transformer
from moe_jax.trees import named_leaves


def expert_names(layer: int) -> list[str]:
    return [f"blocks.{layer}.ffn.experts.{name}" for name in ExpertParams._fields]


def read_matrices(places: Any, dtype: Any) -> Any:
    matrices = [np.empty(stored.shape, dtype) for stored in places]
    for matrix, stored in zip(matrices, places, strict=True):
        read_into(matrix, stored)
    return ExpertParams._make(matrices)


class Pieces:
    """`like` is the planned model, whose dtypes the pieces get."""

    def __init__(self, checkpoint: Published | SavedStep, like: Transformer) -> None:
        self.checkpoint, self.shapes = checkpoint, named_leaves(like)
        self._places = checkpoint.locate(like) if isinstance(checkpoint, Published) else None

    def weight(self, name: str) -> np.ndarray:
        read: Any = self.checkpoint.read
        like = {name: self.shapes[name]}
        return np.asarray((read(like, self._places) if self._places else read(like))[name])

    def places(self, layer: int, expert: int) -> tuple[Stored, ...]:
        """Of a published checkpoint's expert."""
        assert self._places
        return tuple(self._places[name][expert] for name in expert_names(layer))

    def experts(self, layer: int, numbers: Any) -> Any:
        """Yields each of those experts' matrices. A run's are read a layer at a time."""
        names = expert_names(layer)
        if self._places:
            dtype = self.shapes[names[0]].dtype
            return (read_matrices(self.places(layer, expert), dtype) for expert in numbers)
        stacks = list(map(self.weight, names))
        return (ExpertParams._make(stack[expert] for stack in stacks) for expert in numbers)
