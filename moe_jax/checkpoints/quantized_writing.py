"""Writes a quantised model's folder, with only a few tensors in memory at any time."""

import dataclasses
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from moe_jax.checkpoints.hf_config import write_generation_settings
from moe_jax.checkpoints.pieces import Pieces, as_bytes
from moe_jax.checkpoints.quantized_folder import (
    TOKENIZER_FOLDER,
    QuantizedConfig,
    named_arrays,
    tensor_name,
)
from moe_jax.checkpoints.tensors import WEIGHTS_FILE, header_for
from moe_jax.data.tokenizers import ByteTokenizer, Tokenizer
from moe_jax.errors import require
from moe_jax.kernels.conversion import converted
from moe_jax.quantization import held_as, is_quantized
from moe_jax.quantization.layout import PANEL
from moe_jax.registry import with_default_arguments
from moe_jax.schema import Fields
from moe_jax.trees import PyTree, count_bytes, map_leaves, named_leaves
from moe_jax.units import size_text

log = logging.getLogger(__name__)


def _as_stored(weight: PyTree) -> PyTree:
    """An accelerator holds quantised rows in another order than a file does."""
    if not is_quantized(weight):
        return weight
    format = weight.dtype.with_panel(PANEL)
    is_shape = isinstance(weight.codes, jax.ShapeDtypeStruct)
    return held_as(weight, format) if is_shape else converted(weight, format)


def _non_expert_names(pieces: Pieces) -> list[str]:
    return [name for name, info in pieces.infos.items() if info.role != "expert"]


def _shapes(pieces: Pieces) -> dict[str, PyTree]:
    """Of the file's arrays in order: the dense weights, and then one expert after another."""
    shapes: dict[str, PyTree] = {}
    for name in _non_expert_names(pieces):
        shapes |= named_arrays(name, _as_stored(pieces.shapes[name]))
    for layer, like in pieces.expert_likes.items():
        weights = list(zip(pieces.expert_names(layer), map(_as_stored, like), strict=True))
        for expert in range(pieces.model.moe.num_experts):
            for name, weight in weights:
                shapes |= named_arrays(tensor_name(name).format(expert=expert), weight)
    return shapes


def _as_checked_bytes(weights: PyTree, name: str) -> bytes:
    scales = (own.scales for own in named_leaves(weights).values() if is_quantized(own))
    require(
        all(np.isfinite(np.asarray(own, np.float32)).all() for own in scales),
        f"{name} has weights that are not finite, or are too large to quantise",
    )
    return as_bytes(map_leaves(_as_stored, weights))


def _contents(pieces: Pieces) -> Iterator[bytes]:
    """In that order."""
    for name in _non_expert_names(pieces):
        yield _as_checked_bytes(pieces.weights([name]), name)
    for layer in pieces.expert_likes:
        for number, expert in enumerate(pieces.experts(layer, range(pieces.model.moe.num_experts))):
            yield _as_checked_bytes(expert, f"expert {number} of layer {layer}")


def _write_weights(pieces: Pieces, path: Path) -> None:
    shapes = _shapes(pieces)
    size = count_bytes(shapes)
    has_room = shutil.disk_usage(path.parent).free > size
    require(has_room, f"the disk has no room for {size_text(size)} of weights")
    log.info("Writing %s of weights", size_text(size))
    with path.open("wb") as file:
        file.write(header_for(shapes))
        file.writelines(_contents(pieces))


def write_quantized(
    pieces: Pieces, folder: Path, tokenizer: Tokenizer | None, generation: Fields
) -> None:
    """Fills an existing folder with the model as `pieces` hold it."""
    _write_weights(pieces, folder / WEIGHTS_FILE)
    if tokenizer:
        tokenizer.save(folder / TOKENIZER_FOLDER)
    write_generation_settings(folder, generation)
    checkpoint = pieces.checkpoint
    config = QuantizedConfig(
        checkpoint.model,
        dataclasses.replace(with_default_arguments(checkpoint.moe), backend="auto"),
        {name: shape for name, shape in pieces.shapes.items() if is_quantized(shape)},
        reads_bytes=isinstance(tokenizer, ByteTokenizer),
    )
    (folder / "config.json").write_text(json.dumps(config.to_json(), indent=2))
