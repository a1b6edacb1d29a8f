"""Finds tensors in safetensors files, and reads any part of one straight into an array.

The `safetensors` library would map the whole file, and does not say where a tensor lies in it.
"""

import json
import math
import os
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.errors import InputError, first_line
from moe_jax.files import MAX_JSON_BYTES, read_json
from moe_jax.quantization.int8 import converted

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_PIECE_BYTES = 1 << 23  # How much is held on the side while it is converted or cut.
_DTYPES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Stored(NamedTuple):
    """An array's place in a file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def rows(self, start: int, stop: int) -> Stored:
        offset = self.offset + start * self.nbytes // self.shape[0]
        return self._replace(offset=offset, shape=(stop - start, *self.shape[1:]))

    def row(self, index: int) -> Stored:
        return self.rows(index, index + 1)._replace(shape=self.shape[1:])


def weight_files(folder: Path) -> list[str]:
    """The names of a checkpoint's weight files. As in transformers, a single file comes first."""
    if (folder / WEIGHTS_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [WEIGHTS_FILE]
    files = read_json(folder / INDEX_FILE).get("weight_map")
    names = list(files.values()) if isinstance(files, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise InputError(f"{folder / INDEX_FILE} must map tensors to files in its own folder")
    return sorted(set(names))


def _header(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        first = file.read(8)
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(first, "little")
        if first == b"version ":
            raise InputError(f"{path} is a Git LFS pointer; fetch the weights with `git lfs pull`")
        if length > min(size - 8, MAX_JSON_BYTES):
            raise InputError(f"{path} is truncated, or is no safetensors file")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        if entry["dtype"] not in _DTYPES:
            raise InputError(
                f"{path} is quantised ({name} is {entry['dtype']}); use the unquantised checkpoint"
            )
        shape = tuple(entry["shape"])
        if not all(type(number) is int for number in (*shape, *entry["data_offsets"])):
            raise InputError(f"{path} is damaged: the shape or offsets of {name} are no integers")
        if min(shape, default=1) < 1:
            raise InputError(f"{path} is damaged: {name} has the empty shape {shape}")
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        tensors[name] = Stored(path, start, shape, jnp.dtype(_DTYPES[entry["dtype"]]))
        if end > size:
            raise InputError(
                f"{path} is truncated: it has {size:,} bytes, and {name} ends at {end:,}"
            )
        if start < 8 + length or end - start != tensors[name].nbytes:
            raise InputError(f"{path} is damaged: the size of {name} does not fit its shape")
    return tensors


def find_tensors(folder: Path) -> dict[str, Stored]:
    """Every tensor of a checkpoint, by name."""
    tensors: dict[str, Stored] = {}
    for path in (folder / name for name in weight_files(folder)):
        try:
            found = _header(path)
        except InputError:
            raise
        except FileNotFoundError:
            hint = "; weights in other formats are not read" if path.name == WEIGHTS_FILE else ""
            raise InputError(f"{folder} has no {path.name}{hint}") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"cannot read the header of {path}: {first_line(error)}") from None
        if twice := tensors.keys() & found.keys():
            raise InputError(f"{min(twice)} is in more than one file of {folder}")
        tensors |= found
    return tensors


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike, alignment: int = 64) -> np.ndarray:
    """An unfilled array. At this alignment, JAX on CPU takes it over without a copy."""
    size = math.prod(shape) * jnp.dtype(dtype).itemsize
    raw = np.empty(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size].view(dtype).reshape(shape)


def read_into(out: np.ndarray, stored: Stored, index: tuple[slice, ...] = (slice(None),)) -> None:
    """out[...] = stored[index], in the dtype of `out`."""
    stored = stored.rows(*index[0].indices(stored.shape[0])[:2])
    if (out.shape, out.dtype) == (stored.shape, stored.dtype) and out.flags.c_contiguous:
        with stored.file.open("rb") as file:
            file.seek(stored.offset)
            if file.readinto(out.reshape(-1).view(np.uint8).data) != stored.nbytes:
                raise InputError(f"{stored.file} was truncated while it was being read")
        return
    step = max(1, _PIECE_BYTES * len(out) // stored.nbytes)
    for start in range(0, len(out), step):
        part = stored.rows(start, min(start + step, len(out)))
        piece = np.empty(part.shape, part.dtype)
        read_into(piece, part)
        out[start : start + step] = converted(piece[:, *index[1:]], out.dtype)
