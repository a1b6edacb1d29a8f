"""Profiles a model's routing on a text."""

import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_jax import routing
from moe_jax.analysis import measures
from moe_jax.analysis.profile_report import write_profile_report
from moe_jax.analysis.profiles import Profile, Settling
from moe_jax.analysis.recording import Recorder, record
from moe_jax.analysis.trace import Trace
from moe_jax.checkpoints.loading import (
    Checkpoint,
    Source,
    open_checkpoint,
    planned,
    tokenizer_of,
)
from moe_jax.checkpoints.run_folder import SavedStep
from moe_jax.checkpoints.usage import write_usage
from moe_jax.config import DataConfig, SpecialTokens
from moe_jax.data.windows import Window, read_windows, resample
from moe_jax.errors import import_extra, require
from moe_jax.files import new_folder
from moe_jax.inference import evaluation
from moe_jax.inference.evaluation import Evaluation, window_length
from moe_jax.inference.loading import Loaded, load_for_engine
from moe_jax.model import Transformer, count_parameters
from moe_jax.model.counts import expert_bytes

log = logging.getLogger(__name__)

TRACE_FILE = "trace.parquet"
_SHORT_WINDOW, _MAX_CHECKPOINTS = 256, 12


def _repeated_tokens(model: Transformer, max_tokens: int) -> int:
    """How much text the passes for each k and checkpoint take: more for a model that is cheap."""
    return min(max_tokens, int(np.clip(1e10 / count_parameters(model).active, 1024, 16384)))


def _by_k(loaded: Loaded, windows: list[Window]) -> dict[int, Evaluation]:
    own, engine = loaded.model.moe.top_k, evaluation.scoring_engine(loaded, _SHORT_WINDOW)
    results = {}
    for k in np.linspace(1, own, min(own, 8)).round().astype(int).tolist():
        log.info("Scoring with k = %d", k)
        results[k] = evaluation.summarise(evaluation.scored(engine, windows, k))
    return results


def _settling(checkpoint: Checkpoint, dtype: Any, windows: list[Window]) -> Settling | None:
    if not isinstance(checkpoint, SavedStep):
        return None
    saved = [step for step in checkpoint.run.checkpoints.steps() if step <= checkpoint.step]
    if len(saved) < 2:
        return None
    places = np.linspace(0, len(saved) - 1, min(len(saved), _MAX_CHECKPOINTS)).round()
    steps, choices = [saved[int(place)] for place in places], []
    for step in steps:
        log.info("Routing at step %d", step)
        recorder = Recorder(
            load_for_engine(SavedStep(checkpoint.run.path, step), dtype), _SHORT_WINDOW
        )
        choices.append(np.concatenate([experts for _, experts, _ in recorder.run(windows)]))
    loads = [measures.count_load(experts, checkpoint.moe.num_experts) for experts in choices]
    agreement = [measures.shared_experts(experts, choices[-1]).mean(0) for experts in choices]
    return Settling(steps, np.array(agreement), np.asarray(routing.entropy(np.array(loads))))


def profile(
    source: Source, data: str | Path, out: str | Path, *, max_tokens: int = 50_000,
    seq_len: int | None = None, text_field: str = "text", exclude: tuple[str, ...] = (),
    special_tokens: SpecialTokens = "auto", splits: bool = True,
    dtype: Any = None, step: int | None = None, tokenizer: str | None = None,
    expert_memory: int | str | None = None, profile: str | Path | None = None,
) -> Profile:  # fmt: skip
    """Writes trace.parquet, usage.json and report.html into `out`, a new or empty folder.

    The other arguments are those of `moe_jax.evaluate`.
    """
    import_extra("sklearn", "analysis")  # Before the long work, not after it.
    checkpoint = open_checkpoint(source, step)
    require(
        checkpoint.model.moe_layers, f"{checkpoint.name} is a dense model, so it has no routing"
    )
    words, length = tokenizer_of(checkpoint, tokenizer), window_length(checkpoint, seq_len)
    text = DataConfig(
        path=str(data), text_field=text_field, exclude=exclude, special_tokens=special_tokens,
        splits=splits,
    )  # fmt: skip
    windows = list(read_windows(text, words, length, max_tokens))
    with new_folder(out) as folder:
        loaded = load_for_engine(checkpoint, dtype, expert_memory, profile)
        shapes = planned(checkpoint, dtype, jax.sharding.get_mesh())
        repeated = _repeated_tokens(shapes, max_tokens)
        short = resample(windows, words, _SHORT_WINDOW, repeated)
        log.info("Recording the routing of up to %s tokens", f"{max_tokens:,}")
        scores, sample = record(loaded, windows, length, folder / TRACE_FILE)
        trace, by_k = Trace(folder / TRACE_FILE), _by_k(loaded, short)

        log.info("Measuring the trace and the experts")
        domain_load = measures.domain_load(trace)
        load, inputs = domain_load.sum(0), sample.inputs.swapaxes(0, 1)
        slots = sorted({max(trace.num_experts, round(load.size * n / 8)) for n in range(1, 9)})
        similarity = [measures.output_similarity(loaded, i, x) for i, x in enumerate(inputs)]
        del loaded  # A run's other checkpoints take its place.
        result = Profile(
            name=checkpoint.name,
            tokenizer=words,
            trace=trace,
            evaluation=scores,
            is_whole=all(window.weight == 1 for window in windows),
            sample=sample,
            domain_load=domain_load,
            vocabulary=measures.vocabulary_load(trace),
            coactivation=measures.coactivation(trace),
            locality=measures.locality(trace),
            similarity=np.array(similarity),
            by_k=by_k,
            expert_bytes=expert_bytes(shapes),
            hit_rates=dict(zip(slots, measures.hit_rates(trace, load, slots), strict=True)),
            # It loads each checkpoint whole, which a budget forbids.
            settling=None if expert_memory else _settling(checkpoint, dtype, short),
        )
        write_usage(folder, checkpoint.name, trace.layers, load)
        write_profile_report(result, folder / "report.html")
    return result._replace(trace=Trace(Path(out).expanduser() / TRACE_FILE))
