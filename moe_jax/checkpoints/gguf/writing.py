"""Writes a model and its tokenizer as one GGUF file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from moe_jax.checkpoints.families import Family
from moe_jax.checkpoints.gguf.architecture import ROPE_FACTORS, Architecture
from moe_jax.checkpoints.gguf.settings import write_settings
from moe_jax.checkpoints.stored import stored_arrays
from moe_jax.checkpoints.tables import Parameter, as_stored, tensors_in
from moe_jax.files import replacing
from moe_jax.model import Transformer
from moe_jax.schema import Fields

_TYPES = {
    "float32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}


def _tensors(
    model: Transformer, family: Family, architecture: Architecture
) -> Iterator[tuple[str, np.ndarray]]:
    table = architecture.tensor_table(model.config)

    def parameters() -> Iterator[Parameter]:
        for name, info, array in stored_arrays(model, family, architecture.tiles_heads):
            dtype = array.dtype if info.allows_low_precision else np.dtype(np.float32)
            if name.endswith("ffn.shared_gate"):
                # llama.cpp takes this gate's sigmoid as silu(g) / g, so zeros would give NaN.
                array = array if array.any() else np.full(array.shape, 1e-12)
                dtype = np.dtype(np.float32)
            yield Parameter(tensors_in(table, name)[0], array, info.role == "expert", dtype)

    yield from as_stored(parameters())
    if model.head is None and architecture.needs_head:
        yield table["head"][0].name, np.asarray(model.embedding[...])
    if (factors := architecture.rope_factors(model.config)) is not None:
        yield ROPE_FACTORS, factors


def add_metadata(writer: gguf.GGUFWriter, metadata: Fields) -> None:
    for key, value in metadata.items():
        if type(value) is int:  # The library would make it signed, which llama.cpp refuses.
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def write_gguf(model: Transformer, family: Family, vocabulary: Fields, path: Path) -> None:
    """`vocabulary` is the tokenizer's metadata. The file appears only once it is whole."""
    architecture = family.gguf
    assert architecture
    own = write_settings(architecture, model.config, family.stored_config(model.moe))
    metadata = {f"{architecture.name}.{key}": value for key, value in own.items()}
    with (
        replacing(path) as file,
        contextlib.closing(gguf.GGUFWriter(file.name, architecture.name)) as writer,
    ):
        writer.add_name(path.stem)
        writer.add_file_type(_TYPES[model.embedding.dtype.name][1])
        add_metadata(writer, metadata | vocabulary)
        for name, array in _tensors(model, family, architecture):
            writer.add_tensor(
                name, np.ascontiguousarray(array), raw_dtype=_TYPES[array.dtype.name][0]
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
