"""Reads a Hugging Face checkpoint, each device only its own part."""

import collections
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from moe_jax import hub
from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.hf_config import from_transformers, read_generation_settings
from moe_jax.checkpoints.tensors import (
    Stored,
    aligned_empty,
    find_tensors,
    read_into,
    weight_files,
)
from moe_jax.errors import InputError
from moe_jax.model import Transformer, model_shapes
from moe_jax.parameters import ParamInfo, named_infos
from moe_jax.quantization.int8 import held_as
from moe_jax.schema import Fields
from moe_jax.trees import named_leaves, with_leaves

_READERS = 4


class Location(NamedTuple):
    """Where one of our parameters lies: as one array, or as one for each expert."""

    whole: Stored | None = None
    transposed: bool = False
    by_expert: tuple[Stored, ...] = ()

    def read_into(self, out: np.ndarray, index: tuple[slice, ...]) -> None:
        if self.whole is None:
            for part, stored in zip(out, self.by_expert[index[0]], strict=True):
                read_into(part, stored, index[1:])
        elif self.transposed:
            read_into(out.T, self.whole, index[::-1])
        else:
            read_into(out, self.whole, index)


def _same_values(a: Stored, b: Stored) -> bool:
    if a.shape != b.shape or len(a.shape) != 2:
        return False
    for start in range(0, a.shape[0], 1024):
        rows = slice(start, min(start + 1024, a.shape[0]))
        values = np.empty((2, rows.stop - start, *a.shape[1:]), np.float32)
        for out, stored in zip(values, (a, b), strict=True):
            read_into(out, stored, (rows,))
        if not np.array_equal(*values):
            return False
    return True


def _main_dtype(tensors: dict[str, Stored]) -> str:
    sizes: collections.Counter[str] = collections.Counter()
    for stored in tensors.values():
        sizes[stored.dtype.name] += stored.nbytes
    return max(sizes, key=sizes.__getitem__, default="float32").replace("64", "32")


class Published(Checkpoint):
    """A checkpoint whose config has been accepted and whose files are whole."""

    def __init__(self, source: str | Path, folder: Path, values: Fields) -> None:
        try:
            self.family, model, moe = from_transformers(values)
        except InputError as error:
            raise InputError(f"cannot load {source}: {error}") from None
        names = weight_files(folder)
        hub.fetch(source, folder, names)
        tensors = find_tensors(folder)
        generation = read_generation_settings(folder)
        eos = generation.get("eos_token_id", values.get("eos_token_id"))
        super().__init__(
            name=str(source),
            model=dataclasses.replace(model, end_tokens=() if eos is None else eos),
            moe=moe,
            dtype=_main_dtype(tensors),
            folder=folder,
            files=[folder / name for name in names],
            tokenizer_folder=folder,
            generation=generation,
            commit=hub.commit_of(source, folder),
        )
        # Old checkpoints hold RoPE's frequencies, which transformers too computes anew.
        self._tensors = {k: v for k, v in tensors.items() if not k.endswith("rotary_emb.inv_freq")}
        self._locations: dict[str, Location] = {}
        if model.tie_embeddings:
            self._settle_tie()

    def _settle_tie(self) -> None:
        """As in transformers, a stored head that differs from the embedding unties them."""
        embedding, head = (self.family.tensors_of(name)[0].name for name in ("embedding", "head"))
        if head not in self._tensors:
            return
        stored = self._tensors[head]
        if _same_values(self._tensors.setdefault(embedding, stored), stored):
            del self._tensors[head]
        else:
            self.model = dataclasses.replace(self.model, tie_embeddings=False)

    def _locate(
        self, parameter: str, shape: tuple[int, ...], info: ParamInfo, unused: set[str]
    ) -> Location:
        def take(name: str, shape: tuple[int, ...]) -> Stored:
            if name not in self._tensors:
                raise InputError(f"{self.name} is missing the tensor {name}")
            stored = self._tensors[name]
            if stored.shape != shape:
                raise InputError(
                    f"{name} in {self.name} is {stored.shape}, and its config needs {shape}"
                )
            unused.discard(name)
            return stored

        choices = self.family.tensors_of(parameter)
        found = (tensor for tensor in choices if tensor.name.format(expert=0) in self._tensors)
        tensor = next(found, choices[0])
        if info.role != "expert":
            whole = take(tensor.name, shape[::-1] if tensor.transposed else shape)
            return Location(whole, tensor.transposed)
        count, rows, *columns = shape
        part, parts = tensor.part
        joined = (parts * rows, *columns)
        if "{expert}" in tensor.name:
            each = [take(tensor.name.format(expert=expert), joined) for expert in range(count)]
        else:
            stack = take(tensor.name, (count, *joined))
            each = [stack.row(expert) for expert in range(count)]
        return Location(by_expert=tuple(s.rows(part * rows, (part + 1) * rows) for s in each))

    def locations(self, shapes: Transformer | None = None) -> dict[str, Location]:
        """By the name of each parameter. Every tensor of the checkpoint must be used."""
        if self._locations:
            return self._locations
        if shapes is None:
            shapes = self.like if self.like is not None else model_shapes(self.model, self.moe)
        unused = set(self._tensors)
        infos = named_infos(shapes)
        found = {
            name: self._locate(name, held_as(leaf, np.float32).shape, infos[name], unused)
            for name, leaf in named_leaves(shapes).items()
        }
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise InputError(f"{self.name} has the unused tensor {min(unused)}{more}")
        self._locations = found
        return found

    def read[Tree](self, like: Tree) -> Tree:
        locations = self.locations(like if isinstance(like, Transformer) else None)

        def read_leaf(name: str, leaf: jax.ShapeDtypeStruct) -> jax.Array:
            @functools.cache  # Devices that hold the same part share one reading of it.
            def part(bounds: tuple[tuple[int, int], ...]) -> np.ndarray:
                out = aligned_empty(tuple(stop - start for start, stop in bounds), leaf.dtype)
                locations[name].read_into(out, tuple(slice(*pair) for pair in bounds))
                return out

            def for_device(index: tuple[slice, ...] | None) -> np.ndarray:
                pairs = zip(index or (), leaf.shape, strict=True)
                return part(tuple(piece.indices(size)[:2] for piece, size in pairs))

            return jax.make_array_from_callback(leaf.shape, leaf.sharding, for_device)

        leaves = named_leaves(like)
        with ThreadPoolExecutor(_READERS) as pool:
            return with_leaves(like, pool.map(read_leaf, leaves, leaves.values()))
