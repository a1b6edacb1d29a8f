"""Converts the int8 experts in a server's state that earlier releases wrote.

Those have each matrix as int8 [out, in + 4]: a row's codes, and then its float32 scale.
"""

from pathlib import Path

import numpy as np

from moe_jax.checkpoints.pieces import as_bytes, read_expert
from moe_jax.experts import ExpertParams
from moe_jax.kernels.conversion import converted
from moe_jax.offload.store import ExpertStore
from moe_jax.operations.candidates import is_original, write_expert
from moe_jax.operations.identity import served_digest
from moe_jax.quantization import INT8, Weight, is_quantized
from moe_jax.quantization.layout import as_words, in_panels
from moe_jax.quantization.quantized import from_panels
from moe_jax.trees import map_leaves

_SCALE_BYTES = 4


def _old_like(store: ExpertStore) -> ExpertParams:
    def old(weight: Weight) -> Weight:
        if not is_quantized(weight):
            return weight
        out, depth = weight.shape
        return np.empty((out, depth + _SCALE_BYTES), np.int8)

    return map_leaves(old, store.like(0))


def old_digest(store: ExpertStore) -> str | None:
    """What such a state has for this model, if that is served in int8."""
    if any(matrix.dtype.name != INT8.name for matrix in store.like(0).matrices):
        return None
    shapes = [(array.shape, array.dtype) for array in _old_like(store)]
    return served_digest(store.loaded.model, shapes)


def converted_file(store: ExpertStore, file: Path) -> str:
    """Writes the same weights in today's layout beside the file. Returns the new file's name."""

    def new(like: Weight, old: np.ndarray) -> Weight:
        if not is_quantized(like):
            return old
        codes, scales = np.hsplit(old, [-_SCALE_BYTES])
        arrays = as_words(codes), in_panels(scales.view(np.float32))
        return converted(from_panels(INT8, like.matrix_shape, *arrays), like.dtype)

    expert = map_leaves(new, store.like(0), read_expert(file, _old_like(store)))
    return write_expert(file.parent, as_bytes(expert), is_original(file.name))
