"""Writes a model with fewer experts, and says what that costs on text that it was not fitted to."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_jax.analysis import compression
from moe_jax.analysis.measures import output_similarity
from moe_jax.checkpoints.export import choose_family, copy_generation_settings, write_model
from moe_jax.checkpoints.loading import (
    Source,
    open_checkpoint,
    read_model,
    require_floats,
    tokenizer_of,
)
from moe_jax.checkpoints.stand_ins import write_plan
from moe_jax.config import DataConfig
from moe_jax.errors import import_extra, require
from moe_jax.files import new_folder
from moe_jax.inference import evaluation
from moe_jax.inference.evaluation import Evaluation, Window
from moe_jax.inference.loading import Loaded
from moe_jax.model import Transformer

log = logging.getLogger(__name__)

_WINDOW = 511


class Compression(NamedTuple):
    before: Evaluation  # On the held-out text.
    after: Evaluation
    stand_ins: np.ndarray  # [L, E] each old expert itself, the one that it merged into, or -1


def score(model: Transformer, windows: list[Window]) -> Evaluation:
    engine = evaluation.scoring_engine(Loaded(model), max(len(w.tokens) for w in windows))
    return evaluation.summarise(evaluation.scored(engine, windows))


def shrink(
    model: Transformer, calibration: compression.Calibration, keep: int, method: str
) -> tuple[Transformer, np.ndarray]:
    """The smaller model, and its stand-ins."""
    merges_over, aligns, refits = compression.METHODS[method]
    similarity = (output_similarity(Loaded(model), *pair) for pair in enumerate(calibration.inputs))
    pairs = zip(calibration.importance, similarity, strict=True)
    stand_ins = np.array([compression.choose_stand_ins(*pair, keep, merges_over) for pair in pairs])
    small = compression.compressed(model, stand_ins, calibration.load, aligns)
    layers = zip(
        small.moe_layers.items(), model.moe_layers.values(), calibration.inputs, strict=True
    )
    for (number, layer), original, inputs in layers if refits else ():
        log.info("Refitting layer %d", number)
        compression.refit(layer, original, inputs.astype(np.float32))
    return small, stand_ins


def compress(
    source: Source, data: str | Path, out: str | Path, *, keep_experts: int, method: str = "auto",
    max_tokens: int = 12_000, seq_len: int | None = None, text_field: str = "text",
    exclude: tuple[str, ...] = (), dtype: Any = None, step: int | None = None,
    tokenizer: str | None = None,
) -> Compression:  # fmt: skip
    """Writes a Hugging Face folder with `keep_experts` in each layer into `out`, new or empty.

    The last quarter of each domain's text is held out. `method` is "auto", "prune", "merge" or
    "average". The other arguments are those of `moe_jax.evaluate`.
    """
    import_extra("safetensors", "hf")  # Before the long work, not after it.
    require(
        method in compression.METHODS, f"method must be one of {', '.join(compression.METHODS)}"
    )
    checkpoint = open_checkpoint(source, step)
    moe, layers = checkpoint.moe, checkpoint.model.moe_layers
    require(layers, f"{checkpoint.name} is a dense model, so it has no experts")
    require(
        moe.top_k <= keep_experts < moe.num_experts,
        f"keep_experts must be from k = {moe.top_k} to under the model's {moe.num_experts}",
    )
    require_floats(checkpoint, dtype, "compress")
    choose_family(checkpoint.model, moe)
    words = tokenizer_of(checkpoint, tokenizer)
    length = evaluation.window_length(checkpoint, seq_len)
    length = seq_len or min(length, _WINDOW)
    text = DataConfig(path=str(data), text_field=text_field, exclude=exclude)
    windows = evaluation.read_windows(text, words, length, max_tokens, turns=4)
    fitted, held_out = evaluation.split(windows)
    require(held_out, f"{data} is too short to hold some of it out; give more text")
    with new_folder(out) as folder:
        model = read_model(checkpoint, dtype)
        log.info("Calibrating on %s tokens", f"{sum(len(w.tokens) - 1 for w in fitted):,}")
        calibration = compression.calibrate(model, fitted, length)
        small, stand_ins = shrink(model, calibration, keep_experts, method)
        log.info(
            "Scoring both models on %s others", f"{sum(len(w.tokens) - 1 for w in held_out):,}"
        )
        result = Compression(score(model, held_out), score(small, held_out), stand_ins)
        copy_generation_settings(checkpoint, folder)
        write_model(small, folder, words)
        perplexity = {
            "before": result.before.overall.perplexity,
            "after": result.after.overall.perplexity,
        }
        write_plan(folder, layers, stand_ins, method=method, perplexity=perplexity)
    return result
