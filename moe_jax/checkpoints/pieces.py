"""Reads some weights or one expert of a checkpoint, and leaves the rest on disk."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.loading import planned
from moe_jax.checkpoints.published import Published
from moe_jax.checkpoints.tensors import Stored, read_into
from moe_jax.experts import ExpertParams
from moe_jax.parallel.sharding import NO_MESH
from moe_jax.parameters import named_infos
from moe_jax.trees import named_leaves, with_leaves


def one_after_another(file: Path, like: ExpertParams, offset: int = 0) -> tuple[Stored, ...]:
    """The places of an expert's arrays in a file that has them just as they are used."""
    places = []
    for array in like:
        places.append(Stored(file, offset, array.shape, array.dtype))
        offset = places[-1].end
    return tuple(places)


def read_expert(places: tuple[Stored, ...], like: ExpertParams) -> ExpertParams:
    expert = jax.tree.map(lambda array: np.empty(array.shape, array.dtype), like)
    for array, stored in zip(expert, places, strict=True):
        read_into(array, stored)
    return expert


class Pieces:
    """Reads a checkpoint a tensor or an expert at a time, as `load` would hold it in `dtype`.

    Attributes:
        model: the whole of it, as shapes.
        shapes: the same, by name.
        infos: each parameter's, by name.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: DTypeLike | None = None) -> None:
        self.checkpoint = checkpoint
        self.model = planned(checkpoint, dtype, NO_MESH)
        self.shapes = named_leaves(self.model)
        self.infos = named_infos(self.model)
        self.dtype = self.model.embedding.dtype
        self._locations = {}
        if isinstance(checkpoint, Published):
            self._locations = checkpoint.locations(self.model)

    @property
    def dense_names(self) -> list[str]:
        """Of the weights that inference uses beside the routed experts."""
        infos = self.infos.items()
        return [name for name, info in infos if info.role != "expert" and not info.training_only]

    @property
    def expert_like(self) -> ExpertParams:
        """One expert, as shapes."""
        stacks = next(iter(self.model.moe_layers.values())).experts.params
        return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape[1:], s.dtype), stacks)

    def _expert_names(self, layer: int) -> list[str]:
        names = self.model.moe_layers[layer].experts.params.arrays
        return [f"blocks.{layer}.ffn.experts.{name}" for name in names]

    def weights(self, names: Iterable[str]) -> dict[str, jax.Array]:
        with jax.set_mesh(None):
            return self.checkpoint.read({name: self.shapes[name] for name in names})

    def places(self, layer: int) -> list[tuple[Stored, ...]]:
        """Of each expert's arrays in a published checkpoint. A run has none that can be read so."""
        if not self._locations:
            return []
        by_array = (self._locations[name].by_expert for name in self._expert_names(layer))
        return list(zip(*by_array, strict=True))

    def experts(self, layer: int, numbers: Iterable[int]) -> Iterator[ExpertParams]:
        """Each of those experts' weights. A run's are read a layer at a time."""
        like = self.expert_like
        if places := self.places(layer):
            return (read_expert(places[expert], like) for expert in numbers)
        names = self._expert_names(layer)
        stacks = jax.device_get(self.weights(names))
        return (with_leaves(like, (stacks[name][expert] for name in names)) for expert in numbers)
