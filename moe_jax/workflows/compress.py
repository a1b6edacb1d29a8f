"""Writes a model with fewer experts, and says what that costs on text that it was not fitted to."""

import logging
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
from jax.typing import DTypeLike

from moe_jax.analysis import compression
from moe_jax.analysis.measures import output_similarity
from moe_jax.checkpoints.export import write_model
from moe_jax.checkpoints.loading import (
    Source,
    generation_settings,
    open_checkpoint,
    read_model,
    require_floats,
    tokenizer_of,
)
from moe_jax.checkpoints.saving import write_as_run
from moe_jax.checkpoints.stored import choose_family
from moe_jax.config import Backend
from moe_jax.data.windows import TextOptions, Window, hold_out_quarter, read_windows, text_config
from moe_jax.errors import InputError, import_extra, require
from moe_jax.files import check_new_folder, new_folder
from moe_jax.inference import evaluation
from moe_jax.inference.evaluation import Evaluation
from moe_jax.model import Transformer
from moe_jax.model.changes import require_as_configured
from moe_jax.offload.loading import Loaded
from moe_jax.operations.stand_ins import write_plan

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
    groups = model.moe.num_groups
    stand_ins = np.array(
        [compression.choose_within_groups(*pair, keep, merges_over, groups) for pair in pairs]
    )
    small = compression.compressed(model, stand_ins, calibration.load, aligns)
    layers = zip(
        small.moe_layers.items(), model.moe_layers.values(), calibration.inputs, strict=True
    )
    for (number, layer), original, inputs in layers if refits else ():
        log.info("Refitting layer %d", number)
        compression.refit(layer, original, inputs.astype(np.float32))
    return small, stand_ins


def _has_family(model: Transformer) -> bool:
    try:
        choose_family(model.config, model.moe)
    except InputError as error:
        log.info("Writing a run folder, since %s", error)
        return False
    return True


def compress(
    source: Source,
    data: str | Path,
    out: str | Path,
    *,
    keep_experts: int,
    method: str = "auto",
    max_tokens: int = 12_000,
    seq_len: int | None = None,
    dtype: DTypeLike | None = None,
    step: int | None = None,
    tokenizer: str | None = None,
    backend: Backend | None = None,
    **text: Unpack[TextOptions],
) -> Compression:
    """Writes a model with `keep_experts` in each layer into `out`, a new or empty folder.

    It is a Hugging Face folder, or a run folder if no family can express the model. A quarter of
    the sampled text is held out. `method` is "auto", "prune", "merge" or "average". The other
    arguments are those of `moe_jax.evaluate`.
    """
    import_extra("safetensors", "hf")  # Before the long work, not after it.
    require(
        method in compression.METHODS, f"method must be one of {', '.join(compression.METHODS)}"
    )
    if isinstance(source, Transformer):
        require_as_configured(source, "compress")
    checkpoint = open_checkpoint(source, step, backend)
    require(
        checkpoint.model.moe_layers, f"{checkpoint.name} is a dense model, so it has no experts"
    )
    compression.smaller_config(checkpoint.moe, keep_experts)
    require_floats(checkpoint, dtype, "compress")
    check_new_folder(out)
    own_tokenizer = tokenizer_of(checkpoint, tokenizer)
    length = evaluation.window_length(checkpoint, seq_len)
    length = seq_len or min(length, _WINDOW, max(1, max_tokens // 4))
    windows = read_windows(text_config(data, **text), own_tokenizer, length, max_tokens, "training")
    fitted, held_out = hold_out_quarter(windows)
    require(
        held_out,
        f"{data} gives one window of {length} tokens, so none can be held out; give more text or "
        "max_tokens, or a lower seq_len",
    )
    with new_folder(out) as folder:
        model = read_model(checkpoint, dtype)
        log.info("Calibrating on %s tokens", f"{sum(len(w.tokens) - 1 for w in fitted):,}")
        calibration = compression.calibrate(model, fitted, length)
        small, stand_ins = shrink(model, calibration, keep_experts, method)
        log.info(
            "Scoring both models on %s others", f"{sum(len(w.tokens) - 1 for w in held_out):,}"
        )
        result = Compression(score(model, held_out), score(small, held_out), stand_ins)
        generation = generation_settings(checkpoint, tokenizer)
        if _has_family(small):
            write_model(small, folder, own_tokenizer, generation, checkpoint.family_name)
        else:
            write_as_run(small, folder, own_tokenizer, generation)
        perplexity = {
            "before": result.before.overall.perplexity,
            "after": result.after.overall.perplexity,
        }
        write_plan(folder, model, stand_ins, method=method, perplexity=perplexity)
    return result
