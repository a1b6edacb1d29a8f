"""A GGUF model as a checkpoint."""

import dataclasses
import math
from pathlib import Path
from typing import Self

import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType

from moe_jax.checkpoints.dtypes import main_dtype
from moe_jax.checkpoints.gguf.architecture import ROPE_FACTORS
from moe_jax.checkpoints.gguf.blocks import BLOCKS, BlockType
from moe_jax.checkpoints.gguf.settings import BLOCK_NUMBER, read_settings
from moe_jax.checkpoints.located import Located
from moe_jax.checkpoints.sources import Stored, TensorSource
from moe_jax.checkpoints.tables import Tensor, tensors_in
from moe_jax.checkpoints.tensors import FLOAT_DTYPES
from moe_jax.data.gguf_tokenizer import has_tokenizer
from moe_jax.errors import InputError, first_line, require
from moe_jax.gguf_files import GgufFiles, find_gguf
from moe_jax.gguf_header import TensorInfo
from moe_jax.quantization import FORMATS, Format, Quantized

_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


@dataclasses.dataclass(frozen=True)
class _Blocks(TensorSource):
    """Quantised rows."""

    bytes: TensorSource
    block: BlockType

    @property
    def dtype(self) -> Format:  # type: ignore[override]
        return FORMATS[self.block.format]

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        *rows, length = self.bytes.shape
        return (*rows, length // self.block.layout.itemsize * self.block.values)

    def rows(self, start: int, stop: int) -> Self:
        return type(self)(self.bytes.rows(start, stop), self.block)

    def row(self, index: int) -> Self:
        return type(self)(self.bytes.row(index), self.block)

    def take(self, numbers: np.ndarray) -> Self:
        return type(self)(self.bytes.take(numbers), self.block)

    def without_first_axis(self) -> Self:
        return type(self)(self.bytes.without_first_axis(), self.block)

    def read(self) -> Quantized:
        return self.block.decode(np.asarray(self.bytes.read()))


def _source(file: Path, size: float, name: str, info: TensorInfo) -> TensorSource:
    kind = _TYPE_NAMES.get(info.type, f"of type {info.type}")
    # llama.cpp drops leading axes of one.
    shape = (1, info.shape[-1]) if "ffn_gate_inp_shexp" in name else info.shape
    require(min(shape) > 0, f"{file} is damaged: {name} has the empty shape {shape}")
    if kind in FLOAT_DTYPES:
        stored = Stored(file, info.offset, shape, jnp.dtype(FLOAT_DTYPES[kind]))
        source: TensorSource = stored
    else:
        require(
            kind in BLOCKS,
            f"{name} in {file} is {kind}, which is not read; those that are read are "
            f"{', '.join(sorted(BLOCKS))} and floats",
        )
        block = BLOCKS[kind]
        count, rest = divmod(shape[-1], block.values)
        require(len(shape) > 1 and not rest, f"{file} is damaged: {name} is not whole blocks")
        lengths = (*shape[:-1], count * block.layout.itemsize)
        stored = Stored(file, info.offset, lengths, np.dtype(np.uint8))
        source = _Blocks(stored, block)
    if stored.end > size:
        raise InputError(
            f"{file} is truncated: it has {size:,} bytes, and {name} ends at {stored.end:,}"
        )
    return source


def _all_tensors(files: GgufFiles) -> dict[str, TensorSource]:
    tensors: dict[str, TensorSource] = {}
    for number, (file, header) in enumerate(files.headers.items()):
        place = (header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1)
        require(
            place == (number, len(files.headers)),
            f"{file} is one part of a split model, and the parts must keep their names, "
            "which end as in -00001-of-00003.gguf",
        )
        if twice := tensors.keys() & header.tensors.keys():
            raise InputError(f"{min(twice)} is in more than one part of {file}")
        size = file.stat().st_size if files.is_local else math.inf
        tensors |= {name: _source(file, size, name, info) for name, info in header.tensors.items()}
    return tensors


class Gguf(Located):
    """Without `download`, a hub model has only its settings and its dtypes."""

    def __init__(self, source: str | Path, download: bool = True) -> None:
        files = find_gguf(source, download)
        first, (metadata, _) = next(iter(files.headers.items()))
        tensors = _all_tensors(files)
        factors = tensors.pop(ROPE_FACTORS, None)
        try:
            shapes = {name: tensor.shape for name, tensor in tensors.items()}
            architecture, model, moe = read_settings(metadata, shapes)
            if factors and files.is_local:
                model = architecture.with_rope_factors(model, np.asarray(factors.read(), "f"))
        except (ValueError, TypeError, IndexError) as error:  # A key may have any value.
            raise InputError(f"cannot load {source}: {first_line(error)}") from None
        self._table = architecture.tensor_table(model)
        unread = range(model.num_layers, metadata[f"{architecture.name}.block_count"])
        for name in list(tensors):
            if (block := BLOCK_NUMBER.match(name)) and int(block[1]) in unread:
                del tensors[name]
        sampling = {
            ours: metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()
        }
        sampling = {name: value for name, value in sampling.items() if value is not None}
        super().__init__(
            name=str(source),
            model=model,
            moe=moe,
            dtype=main_dtype(tensors.values()),
            folder=first,
            files=list(files.headers),
            tokenizer_folder=first if has_tokenizer(metadata) else None,
            generation=sampling and sampling | {"do_sample": True},
            commit=files.commit,
            tensors=tensors,
        )

    def tensors_of(self, parameter: str) -> list[Tensor]:
        return tensors_in(self._table, parameter)
