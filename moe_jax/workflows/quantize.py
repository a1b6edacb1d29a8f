"""`moe-jax quantize`: writes a model in int8 or int4, and measures what that costs."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from moe_jax.checkpoints.dtypes import QUANTIZED, dtypes_of
from moe_jax.checkpoints.loading import (
    Source,
    find_tokenizer,
    generation_settings,
    open_checkpoint,
    tokenizer_of,
)
from moe_jax.checkpoints.located import Located
from moe_jax.checkpoints.pieces import Pieces
from moe_jax.checkpoints.quantized_folder import QuantizedFolder
from moe_jax.checkpoints.quantized_writing import write_quantized
from moe_jax.config import Backend
from moe_jax.data.windows import TextOptions, read_windows, text_config
from moe_jax.errors import require
from moe_jax.files import is_gguf, new_folder
from moe_jax.inference.comparison import Comparison, Outputs, compare, outputs_for
from moe_jax.inference.evaluation import window_length
from moe_jax.model import Transformer
from moe_jax.model.changes import require_as_configured
from moe_jax.offload.loading import load_for_engine
from moe_jax.trees import count_bytes

log = logging.getLogger(__name__)

_WINDOW = 512
_CACHED_LAYERS = 3  # One in use, the next on its way, and room for how experts are aligned.


@dataclasses.dataclass(frozen=True)
class Quantization:
    """The bytes of the weights before and after, and how the predictions changed, if measured."""

    bytes_before: int
    bytes_after: int
    comparison: Comparison | None


def _outputs(pieces: Pieces, windows: Sequence[np.ndarray]) -> Outputs:
    """Experts that can be read as they lie pass through a small cache. Others would first be
    copied, so they are loaded if they fit."""
    checkpoint = pieces.checkpoint
    budget: int | str | None = "auto" if checkpoint.folder else None
    if len(pieces.expert_likes) > _CACHED_LAYERS and all(map(pieces.places, pieces.expert_likes)):
        layer = checkpoint.moe.num_experts * max(map(count_bytes, pieces.expert_likes.values()))
        budget = max(10**8, _CACHED_LAYERS * layer)
    return outputs_for(load_for_engine(checkpoint, expert_memory=budget), windows)


def _stored_bytes(pieces: Pieces) -> int:
    if isinstance(pieces.checkpoint, Located):
        return sum(file.stat().st_size for file in pieces.checkpoint.files)
    return count_bytes(pieces.model)


def quantize(
    source: Source,
    out: str | Path,
    *,
    dtype: str = "int4",
    data: str | Path = "",
    seq_len: int | None = None,
    max_tokens: int = 4096,
    step: int | None = None,
    tokenizer: str | None = None,
    backend: Backend | None = None,
    **text: Unpack[TextOptions],
) -> Quantization:
    """Writes a model in `dtype`, "int4" or "int8", into `out`, a new or empty folder.

    It then compares the two models on `max_tokens` of `data`, by default Python's library and
    manual. With 0 it compares nothing. The text has no effect on the weights. The other arguments
    are those of `moe_jax.evaluate`.
    """
    require(dtype in QUANTIZED, f"dtype must be one of {', '.join(QUANTIZED)}, got {dtype!r}")
    require(max_tokens >= 0, f"max_tokens must be at least 0, got {max_tokens}")
    require(not is_gguf(out), "quantize writes a folder, and only `export` writes a GGUF file")
    if isinstance(source, Transformer):
        require_as_configured(source, "quantize")
    with new_folder(out) as folder:
        checkpoint = open_checkpoint(source, step, backend)
        own_tokenizer = find_tokenizer(checkpoint, tokenizer)
        has_own_folder = isinstance(checkpoint, QuantizedFolder)
        windows = []
        if max_tokens:
            length = seq_len or min(window_length(checkpoint, None), _WINDOW)
            own_tokenizer = own_tokenizer or tokenizer_of(checkpoint)
            config = text_config(data, **text)
            found = read_windows(
                config, own_tokenizer, window_length(checkpoint, length), max_tokens
            )
            windows = [window.tokens for window in found]
        original = Pieces(checkpoint)
        pieces = Pieces(checkpoint, dtype)
        require(
            dtypes_of(pieces.model) != dtypes_of(original.model) or not has_own_folder,
            f"{checkpoint.name} is quantised already, and {dtype} would change nothing",
        )
        generation = generation_settings(checkpoint, tokenizer)
        write_quantized(pieces, folder, own_tokenizer, generation)
    written = Pieces(open_checkpoint(out, backend=backend))
    sizes = _stored_bytes(original), _stored_bytes(written)
    if not windows:
        return Quantization(*sizes, None)
    log.info("%s is whole. Comparing it with the original", out)
    comparison = compare(_outputs(original, windows), _outputs(written, windows), windows)
    require(
        math.isfinite(comparison.kl),
        f"the logits of {checkpoint.name} or {out} are not finite; the weights may be damaged",
    )
    return Quantization(*sizes, comparison)
