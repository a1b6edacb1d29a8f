"""A GGUF model as a checkpoint."""

import dataclasses
import math
from pathlib import Path
from typing import Self

import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType

from moe_jax.checkpoints.dtypes import main_dtype
from moe_jax.checkpoints.families import Tensor
from moe_jax.checkpoints.gguf.architecture import ROPE_FACTORS, ROTATED, tensor_name
from moe_jax.checkpoints.gguf.blocks import BLOCKS, BlockType
from moe_jax.checkpoints.gguf.settings import read_settings, with_rope_factors
from moe_jax.checkpoints.located import Located
from moe_jax.checkpoints.sources import Stored, TensorSource
from moe_jax.checkpoints.tensors import FLOAT_DTYPES
from moe_jax.data.gguf_tokenizer import has_tokenizer
from moe_jax.errors import InputError, first_line, require
from moe_jax.gguf_files import GgufFiles, find_gguf
from moe_jax.gguf_header import TensorInfo
from moe_jax.quantization import FORMATS, Format, Quantized

_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
_FUSED_EXPERTS = {"ffn_gate_exps": 0, "ffn_up_exps": 1}  # Their parts of ffn_gate_up_exps.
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

    def read(self) -> Quantized:
        return self.block.decode(np.asarray(self.bytes.read()))


@dataclasses.dataclass(frozen=True)
class _Reordered(TensorSource):
    """The rows `order` of an array."""

    stored: Stored
    order: np.ndarray

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.stored.dtype

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self.order), *self.stored.shape[1:])

    def rows(self, start: int, stop: int) -> Self:
        return type(self)(self.stored, self.order[start:stop])

    def row(self, index: int) -> Stored:
        return self.stored.row(self.order[index])

    def read(self) -> np.ndarray:
        first = int(self.order.min())
        return self.stored.rows(first, int(self.order.max()) + 1).read()[self.order - first]


def _with_halves_apart(source: TensorSource, head_size: int) -> TensorSource:
    """llama.cpp has next to each other the two rows of a head that RoPE rotates together."""
    if isinstance(source, _Blocks):
        return _Blocks(_with_halves_apart(source.bytes, head_size), source.block)
    assert isinstance(source, Stored)
    if source.shape[0] % head_size:  # It will be refused for its shape.
        return source
    order = np.arange(source.shape[0]).reshape(-1, head_size // 2, 2).swapaxes(1, 2)
    return _Reordered(source, order.ravel())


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
            architecture, model, moe = read_settings(metadata, tensors)
            if factors and files.is_local:
                model = with_rope_factors(model, np.asarray(factors.read(), np.float32))
        except (InputError, TypeError) as error:  # A key may have a value of any type.
            raise InputError(f"cannot load {source}: {first_line(error)}") from None
        for layer in range(model.num_layers if architecture.interleaves_rope else 0):
            for name in (tensor_name(f"blocks.{layer}.{own}") for own in ROTATED):
                if name in tensors:
                    tensors[name] = _with_halves_apart(tensors[name], model.head_size)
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
        name = tensor_name(parameter)
        fused = [
            Tensor(name.replace(own, "ffn_gate_up_exps"), part=(part, 2))
            for own, part in _FUSED_EXPERTS.items()
            if own in name
        ]
        return [Tensor(name, transposed=parameter.endswith("router.weight")), *fused]
