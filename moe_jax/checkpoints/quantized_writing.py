"""Writes a quantised model's folder, with only a few tensors in memory at any time."""

import dataclasses
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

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
from moe_jax.trees import PyTree, count_bytes, map_leaves
from moe_jax.units import size_text

log = logging.getLogger(__name__)

_MOST_THREADS = 8  # Each holds a tensor, or of a run, a layer's experts.


def _as_stored(weight: PyTree) -> PyTree:
    """An accelerator holds quantised rows in another order than a file does."""
    if not is_quantized(weight):
        return weight
    format = weight.dtype.with_panel(PANEL)
    is_shape = isinstance(weight.codes, jax.ShapeDtypeStruct)
    return held_as(weight, format) if is_shape else converted(weight, format)


def _parts(pieces: Pieces) -> dict[str | int, dict[str, PyTree]]:
    """The shapes of the file's arrays in order: by each dense parameter, and by each MoE layer."""
    parts: dict[str | int, dict[str, PyTree]] = {
        name: named_arrays(name, _as_stored(shape))
        for name, shape in pieces.shapes.items()
        if pieces.infos[name].role != "expert"
    }
    for layer, like in pieces.expert_likes.items():
        weights = list(zip(pieces.expert_names(layer), map(_as_stored, like), strict=True))
        parts[layer] = {}
        for expert, (name, weight) in itertools.product(
            range(pieces.model.moe.num_experts), weights
        ):
            parts[layer] |= named_arrays(tensor_name(name).format(expert=expert), weight)
    return parts


def _write_weights(pieces: Pieces, path: Path) -> None:
    parts = _parts(pieces)
    header = header_for({name: shape for part in parts.values() for name, shape in part.items()})
    *offsets, size = itertools.accumulate(map(count_bytes, parts.values()), initial=len(header))
    has_room = shutil.disk_usage(path.parent).free > size
    require(has_room, f"the disk has no room for {size_text(size)} of weights")
    log.info("Writing %s of weights", size_text(size))
    path.write_bytes(header)

    def weights_of(part: str | int) -> Iterable[PyTree]:
        if isinstance(part, str):
            return [pieces.weights([part])]
        return pieces.experts(part, range(pieces.model.moe.num_experts))

    def write(part: str | int, offset: int) -> None:
        with path.open("r+b") as file:
            file.seek(offset)
            file.writelines(as_bytes(map_leaves(_as_stored, own)) for own in weights_of(part))

    with ThreadPoolExecutor(min(_MOST_THREADS, os.process_cpu_count() or 1)) as pool:
        list(pool.map(write, parts, offsets))
    with path.open("r+b") as file:  # The original may be deleted as soon as this returns.
        os.fsync(file.fileno())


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
