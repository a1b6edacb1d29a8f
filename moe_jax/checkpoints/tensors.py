"""Reads and writes the headers of safetensors files.

The `safetensors` library would map the whole file, does not say where a tensor lies in it, and
writes only what is all in memory.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp

from moe_jax.checkpoints.sources import Stored
from moe_jax.errors import InputError, first_line
from moe_jax.files import MAX_JSON_BYTES, read_json
from moe_jax.trees import Leaf, count_bytes

_PAGE = 4096
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

FLOAT_DTYPES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_DTYPES = FLOAT_DTYPES | {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "U32": "uint32",
    "BOOL": "bool",
}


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
                f"{path} is quantised in a way that is not read: {name} is {entry['dtype']}"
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


def header_for(shapes: Mapping[str, Leaf]) -> bytes:
    """What a file begins with, if those arrays follow in order. They then begin on a new page."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    entries = {}
    end = 0
    for name, array in shapes.items():
        offsets = [end, end + count_bytes(array)]
        end = offsets[1]
        entries[name] = {
            "dtype": names[array.dtype.name],
            "shape": array.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _PAGE)
    return len(text).to_bytes(8, "little") + text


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
