"""Reads a Hugging Face checkpoint, each device only its own part."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_jax import hub
from moe_jax.checkpoints.families import tensor_names
from moe_jax.checkpoints.hf_config import from_transformers, read_generation_settings
from moe_jax.checkpoints.tensors import (
    Stored,
    aligned_empty,
    find_tensors,
    read_into,
    weight_files,
)
from moe_jax.errors import InputError
from moe_jax.int8 import held_as
from moe_jax.model import Transformer
from moe_jax.trees import named_leaves, with_leaves

_READERS = 4
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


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


class Published:
    """A checkpoint whose config has been accepted and whose files are whole."""

    def __init__(self, source: str | Path, folder: Path, values: dict[str, Any]) -> None:
        self.name, self.folder, self.tokenizer_folder = str(source), folder, folder
        self.tokenizer_name = self.name
        self.commit = hub.commit_of(source, folder)
        try:
            self.family, self.model, self.moe = from_transformers(values)
        except InputError as error:
            raise InputError(f"cannot load {source}: {error}") from None
        self.files = [folder / name for name in weight_files(folder)]
        hub.fetch(source, folder, [file.name for file in self.files])
        tensors = find_tensors(folder)
        # Old checkpoints hold RoPE's frequencies, which transformers too computes anew.
        self._tensors = {k: v for k, v in tensors.items() if not k.endswith("rotary_emb.inv_freq")}
        if self.model.tie_embeddings and _HEAD in tensors:
            self._settle_tie()
        sizes: dict[str, int] = {}
        for stored in tensors.values():
            sizes[stored.dtype.name] = sizes.get(stored.dtype.name, 0) + stored.nbytes
        self.dtype = max(sizes, key=sizes.__getitem__, default="float32").replace("64", "32")

        self.generation = read_generation_settings(folder)
        ends = self.generation.get("eos_token_id", values.get("eos_token_id"))
        self.model = dataclasses.replace(self.model, end_tokens=() if ends is None else ends)

    def _settle_tie(self) -> None:
        """As in transformers, a stored head that differs from the embedding unties them."""
        head = self._tensors[_HEAD]
        if _same_values(self._tensors.setdefault(_EMBEDDING, head), head):
            del self._tensors[_HEAD]
        else:
            self.model = dataclasses.replace(self.model, tie_embeddings=False)

    def locate(self, shapes: Transformer) -> dict[str, list[Stored]]:
        """Where each parameter lies: as one array, or one for each expert. All must be used."""
        unused = set(self._tensors)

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

        def find(parameter: str, shape: tuple[int, ...]) -> list[Stored]:
            names = tensor_names(self.family, parameter)
            name = next((name for name in names if name.format(0) in self._tensors), names[0])
            if len(shape) < 3:
                return [take(name, shape[::-1] if ".router." in parameter else shape)]
            experts, rows, columns = shape
            if "{}" in name:
                return [take(name.format(e), (rows, columns)) for e in range(experts)]
            halves, first = 1 + (not parameter.endswith("down")), rows * parameter.endswith("up")
            fused = take(name, (experts, halves * rows, columns))
            return [fused.row(e).rows(first, first + rows) for e in range(experts)]

        leaves = named_leaves(shapes).items()
        places = {name: find(name, held_as(leaf, np.float32).shape) for name, leaf in leaves}
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise InputError(f"{self.name} has the unused tensor {min(unused)}{more}")
        return places

    def read(self, like: Transformer, places: dict[str, list[Stored]] | None = None) -> Transformer:
        """The weights, with the dtypes and shardings of `like`."""
        places = places or self.locate(like)

        def read_leaf(name: str, leaf: jax.ShapeDtypeStruct) -> jax.Array:
            @functools.cache  # Devices that hold the same part share one reading of it.
            def part(bounds: tuple[tuple[int, int], ...]) -> np.ndarray:
                index = tuple(slice(*pair) for pair in bounds)
                out = aligned_empty(tuple(stop - start for start, stop in bounds), leaf.dtype)
                if leaf.ndim == 3:
                    for matrix, stored in zip(out, places[name][index[0]], strict=True):
                        read_into(matrix, stored, index[1:])
                elif ".router." in name:
                    read_into(out.T, places[name][0], index[::-1])
                else:
                    read_into(out, places[name][0], index)
                return out

            def for_device(index: Any) -> np.ndarray:
                return part(tuple(s.indices(n)[:2] for s, n in zip(index, leaf.shape, strict=True)))

            return jax.make_array_from_callback(leaf.shape, leaf.sharding, for_device)

        leaves = named_leaves(like)
        with ThreadPoolExecutor(_READERS) as pool:
            return with_leaves(like, pool.map(read_leaf, leaves, leaves.values()))
