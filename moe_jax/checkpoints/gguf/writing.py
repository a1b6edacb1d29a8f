"""Writes a model and its tokenizer as one GGUF file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from moe_jax.checkpoints.families import Family
from moe_jax.checkpoints.gguf.architecture import ROPE_FACTORS, ROTATED, Architecture, tensor_name
from moe_jax.checkpoints.hf_config import effective_settings
from moe_jax.checkpoints.stored import stored_arrays
from moe_jax.config import ModelConfig
from moe_jax.files import replacing
from moe_jax.model import Transformer
from moe_jax.model.mixers.rope import Rope
from moe_jax.schema import Fields

_USUAL_CONTEXT = 4096  # For a model that has no limit, since GGUF needs one.
_TYPES = {
    "float32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}


def _interleaved(array: np.ndarray, head_size: int) -> np.ndarray:
    """Puts next to each other the two rows of a head that RoPE rotates together."""
    halves = array.reshape(-1, 2, head_size // 2, *array.shape[1:])
    return halves.swapaxes(1, 2).reshape(array.shape)


def _tensors(
    model: Transformer, family: Family, architecture: Architecture
) -> Iterator[tuple[str, np.ndarray]]:
    config = model.config
    for parameter, info, array in stored_arrays(model, family):
        if architecture.interleaves_rope and parameter.endswith(ROTATED):
            array = _interleaved(array, config.head_size)
        if parameter.endswith("ffn.shared_gate"):
            # llama.cpp takes this gate's sigmoid as silu(g) / g, so a gate of zeros would give NaN.
            array = array.astype(np.float32) if array.any() else np.full(array.shape, 1e-12, "f")
        elif not info.allows_low_precision:
            array = array.astype(np.float32)
        yield tensor_name(parameter), array.T if info.role == "router" else array
    if model.head is None and architecture.needs_head:
        yield tensor_name("head"), np.asarray(model.embedding[...])
    if config.rope_scaling.kind == "llama3":
        plain = Rope(config.head_size, config.rope_theta)
        scaled = Rope(config.head_size, config.rope_theta, config.rope_scaling)
        yield ROPE_FACTORS, plain.frequencies() / scaled.frequencies()


def _lengths(config: ModelConfig, name: str) -> Fields:
    values: Fields = {"context_length": config.context or config.trained_length or _USUAL_CONTEXT}
    if config.rope_scaling.kind == "linear":
        values |= {"rope.scaling.type": "linear", "rope.scaling.factor": config.rope_scaling.factor}
    return {f"{name}.{key}": value for key, value in values.items()}


def write_gguf(model: Transformer, family: Family, vocabulary: Fields, path: Path) -> None:
    """`vocabulary` is the tokenizer's metadata. The file appears only once it is whole."""
    architecture = family.gguf
    assert architecture
    settings = effective_settings(model.config, family.stored_config(model.moe))
    metadata = architecture.metadata(settings) | _lengths(model.config, architecture.name)
    with (
        replacing(path) as file,
        contextlib.closing(gguf.GGUFWriter(file.name, architecture.name)) as writer,
    ):
        writer.add_name(path.stem)
        writer.add_file_type(_TYPES[model.embedding.dtype.name][1])
        for key, value in (metadata | vocabulary).items():
            if type(value) is int:  # The library would make it signed, which llama.cpp refuses.
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, array in _tensors(model, family, architecture):
            writer.add_tensor(
                name, np.ascontiguousarray(array), raw_dtype=_TYPES[array.dtype.name][0]
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
