"""Reads some weights or one expert of a checkpoint, and leaves the rest on disk."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from jax.typing import DTypeLike

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.dtypes import dtypes_of, held_in
from moe_jax.checkpoints.loading import planned
from moe_jax.checkpoints.located import Located
from moe_jax.checkpoints.sources import Stored, TensorSource, empty_like, read_into
from moe_jax.experts import ExpertParams
from moe_jax.model import Transformer
from moe_jax.parallel.sharding import NO_MESH, placed
from moe_jax.parameters import named_infos
from moe_jax.trees import PyTree, named_leaves, with_leaves

_MOST_THREADS = 8


def one_after_another(file: Path, like: ExpertParams, offset: int = 0) -> tuple[Stored, ...]:
    """The places of an expert's arrays in a file that has them just as they are used."""
    places = []
    for array in jax.tree.leaves(like):
        places.append(Stored(file, offset, array.shape, array.dtype))
        offset = places[-1].end
    return tuple(places)


def as_bytes(weights: PyTree) -> bytes:
    """What such a file has for them."""
    return b"".join(array.tobytes() for array in jax.tree.leaves(weights))


def read_expert(file: Path, like: ExpertParams) -> ExpertParams:
    """From such a file."""
    arrays = (stored.read() for stored in one_after_another(file, like))
    return jax.tree.unflatten(jax.tree.structure(like), arrays)


def _from_sources(sources: tuple[TensorSource, ...], like: ExpertParams) -> ExpertParams:
    expert = empty_like(like)
    for weight, source in zip(expert, sources, strict=True):
        read_into(weight, source)
    return expert


def _read_ahead(
    experts: Iterable[tuple[TensorSource, ...]], like: ExpertParams
) -> Iterator[ExpertParams]:
    """On several threads, since converting them may take longer than reading."""
    threads = min(_MOST_THREADS, os.process_cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(lambda own: _from_sources(own, like), experts, buffersize=2 * threads)


class Pieces:
    """Reads a checkpoint a tensor or an expert at a time, as `load` would hold it in `dtype`.

    With `like`, each weight instead gets the dtype that it has in that model.

    Attributes:
        model: the whole of it, as shapes.
        shapes: the same, by name.
        infos: each parameter's, by name.
        expert_likes: by the number of each MoE layer, one of its experts as shapes.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: DTypeLike | None = None,
        like: Transformer | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.model = planned(checkpoint, dtype, NO_MESH)
        if like is not None:
            dtypes = {**dtypes_of(self.model), **dtypes_of(like)}
            self.model = placed(held_in(self.model, None, dtypes), NO_MESH)
        self.shapes = named_leaves(self.model)
        self.infos = named_infos(self.model)
        self.expert_likes: dict[int, ExpertParams] = {
            number: jax.tree.map(
                lambda stack: jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype),
                layer.experts.params,
            )
            for number, layer in self.model.moe_layers.items()
        }
        self._locations = {}
        if isinstance(checkpoint, Located):
            self._locations = checkpoint.locations(self.model)

    @property
    def dense_names(self) -> list[str]:
        """Of the weights that inference uses beside the routed experts."""
        infos = self.infos.items()
        return [name for name, info in infos if info.role != "expert" and not info.training_only]

    @property
    def distinct_expert_likes(self) -> list[ExpertParams]:
        """One for each way in which a layer's formats are mixed."""
        likes = self.expert_likes.values()
        return list({jax.tree.structure(like): like for like in likes}.values())

    def expert_names(self, layer: int) -> list[str]:
        names = self.model.moe_layers[layer].experts.params.arrays
        return [f"blocks.{layer}.ffn.experts.{name}" for name in names]

    def weights(self, names: Iterable[str]) -> dict[str, jax.Array]:
        with jax.set_mesh(None):
            return self.checkpoint.read({name: self.shapes[name] for name in names})

    def _sources(self, layer: int) -> list[tuple[TensorSource, ...]]:
        """Of each expert's weights. A run has none that can be read one by one."""
        if not self._locations:
            return []
        by_weight = (self._locations[name].by_expert for name in self.expert_names(layer))
        return list(zip(*by_weight, strict=True))

    def places(self, layer: int) -> list[tuple[Stored, ...]]:
        """Of each expert's arrays, if all lie in the checkpoint just as they are used."""
        dtypes = [weight.dtype for weight in self.expert_likes[layer]]
        found = [
            [source.places(dtype) for source, dtype in zip(sources, dtypes, strict=True)]
            for sources in self._sources(layer)
        ]
        return [sum(own, ()) for own in found] if all(map(all, found)) else []

    def experts(self, layer: int, numbers: Iterable[int]) -> Iterator[ExpertParams]:
        """Each of those experts' weights. A run's are read a layer at a time."""
        like = self.expert_likes[layer]
        if sources := self._sources(layer):
            return _read_ahead((sources[expert] for expert in numbers), like)
        names = self.expert_names(layer)
        stacks = jax.device_get(self.weights(names))
        return (with_leaves(like, (stacks[name][expert] for name in names)) for expert in numbers)
