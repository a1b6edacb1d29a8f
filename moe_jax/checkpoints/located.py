"""A checkpoint of named tensors that can be read in parts, each device reading only its own."""

import abc
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.sources import Computed, TensorSource, aligned_empty, empty_like, read_into
from moe_jax.checkpoints.tables import Tensor
from moe_jax.errors import InputError, require
from moe_jax.model import Transformer, model_shapes
from moe_jax.parameters import ParamInfo, named_infos
from moe_jax.quantization import FORMATS, DType, Format, Quantized, is_quantized
from moe_jax.trees import PyTree, named_leaves, shardings_of, with_leaves

_READERS = 4


def _as_ours(source: TensorSource, tensor: Tensor, shape: tuple[int, ...]) -> TensorSource:
    """A parameter of that shape, or one expert's, from the tensor that holds it."""
    if tensor.heads:
        source = source.without_first_axis()
    if tensor.transposed:
        dtype = None if isinstance(source.dtype, Format) else source.dtype
        source = Computed.of(source, np.transpose, source.shape[::-1], dtype)
    part, parts = tensor.part
    if tensor.rows:
        source = source.take(tensor.rows.numbers)
    elif parts > 1:
        rows = source.shape[0] // parts
        source = source.rows(part * rows, (part + 1) * rows)
    if tensor.conversion:
        source = Computed.of(source, tensor.conversion.read, shape)
    return source


class Location(NamedTuple):
    """Where one of our parameters lies: as one tensor, or as one for each expert."""

    whole: TensorSource | None = None
    by_expert: tuple[TensorSource, ...] = ()

    @property
    def dtype(self) -> np.dtype | Format:
        return (self.whole or self.by_expert[0]).dtype

    def read_into(self, out: PyTree, index: tuple[slice, ...]) -> None:
        if self.whole is None:
            for number, source in enumerate(self.by_expert[index[0]]):
                read_into(out[number], source, index[1:])
        else:
            read_into(out, self.whole, index)

    def read_floats(self, like: jax.ShapeDtypeStruct) -> jax.Array:
        @functools.cache  # Devices that hold the same part share one reading of it.
        def part(bounds: tuple[tuple[int, int], ...]) -> np.ndarray:
            out = aligned_empty(tuple(stop - start for start, stop in bounds), like.dtype)
            self.read_into(out, tuple(slice(*pair) for pair in bounds))
            return out

        def for_device(index: tuple[slice, ...] | None) -> np.ndarray:
            pairs = zip(index or (), like.shape, strict=True)
            return part(tuple(piece.indices(size)[:2] for piece, size in pairs))

        return jax.make_array_from_callback(like.shape, like.sharding, for_device)

    def read_quantized(self, like: Quantized) -> Quantized:
        out = empty_like(like)
        self.read_into(out, (slice(None),) * like.ndim)
        return jax.device_put(out, shardings_of(like))


@dataclasses.dataclass(kw_only=True, eq=False)
class Located(Checkpoint):
    """A subclass finds the tensors, and says which of them holds each parameter."""

    tensors: dict[str, TensorSource] = dataclasses.field(repr=False)
    _locations: dict[str, Location] = dataclasses.field(default_factory=dict, repr=False)

    @abc.abstractmethod
    def tensors_of(self, parameter: str) -> list[Tensor]:
        """What a parameter such as `blocks.0.ffn.experts.up` may be stored as."""

    def _locate(
        self, parameter: str, shape: tuple[int, ...], info: ParamInfo, unused: set[str]
    ) -> Location:
        def take(name: str, shape: tuple[int, ...]) -> TensorSource:
            if name not in self.tensors:
                raise InputError(f"{self.name} is missing the tensor {name}")
            source = self.tensors[name]
            if source.shape != shape:
                raise InputError(
                    f"{name} in {self.name} is {source.shape}, and its config needs {shape}"
                )
            unused.discard(name)
            return source

        choices = self.tensors_of(parameter)
        found = (tensor for tensor in choices if tensor.name.format(expert=0) in self.tensors)
        tensor = next(found, choices[0])
        if info.role != "expert":
            return Location(_as_ours(take(tensor.name, tensor.stored_shape(shape)), tensor, shape))
        count = shape[0]
        first = self.tensors.get(tensor.name.format(expert=0))
        if first and first.dtype is FORMATS["mxfp4"]:  # Its blocks always lie along the inputs.
            tensor = tensor._replace(transposed=False)
        stored = tensor.stored_shape(shape[1:])
        if "{expert}" in tensor.name:
            each = [take(tensor.name.format(expert=expert), stored) for expert in range(count)]
        else:
            stack = take(tensor.name, (count, *stored))
            each = [stack.row(expert) for expert in range(count)]
        formats = {own.dtype if isinstance(own.dtype, Format) else None for own in each}
        require(len(formats) == 1, f"the experts of {parameter} in {self.name} differ in format")
        return Location(by_expert=tuple(_as_ours(own, tensor, shape[1:]) for own in each))

    def locations(self, shapes: Transformer | None = None) -> dict[str, Location]:
        """By the name of each parameter. Every tensor of the checkpoint must be used."""
        if self._locations:
            return self._locations
        if shapes is None:
            shapes = self.like if self.like is not None else model_shapes(self.model, self.moe)
        unused = set(self.tensors)
        infos = named_infos(shapes)
        found = {
            name: self._locate(name, leaf.shape, infos[name], unused)
            for name, leaf in named_leaves(shapes).items()
        }
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise InputError(f"{self.name} has the unused tensor {min(unused)}{more}")
        self._locations = found
        return found

    def dtypes(self, shapes: Transformer) -> dict[str, DType]:
        return {name: own.dtype for name, own in self.locations(shapes).items()}

    def read[Tree](self, like: Tree) -> Tree:
        locations = self.locations(like if isinstance(like, Transformer) else None)

        def read_leaf(name: str, leaf: PyTree) -> PyTree:
            own = locations[name]
            return own.read_quantized(leaf) if is_quantized(leaf) else own.read_floats(leaf)

        leaves = named_leaves(like)
        with ThreadPoolExecutor(_READERS) as pool:
            return with_leaves(like, pool.map(read_leaf, leaves, leaves.values()))
