"""Profiles a model's routing on a text."""

import logging
from pathlib import Path
from typing import Unpack

import jax
import numpy as np
from jax.typing import DTypeLike

from moe_jax import routing
from moe_jax.analysis import measures
from moe_jax.analysis.profile_report import write_profile_report
from moe_jax.analysis.profiles import Profile, Settling
from moe_jax.analysis.recording import Recorder, record
from moe_jax.analysis.trace import Trace
from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.loading import Source, open_checkpoint, planned, tokenizer_of
from moe_jax.checkpoints.saved_step import SavedStep
from moe_jax.config import Backend
from moe_jax.data.windows import TextOptions, Window, read_windows, resample, text_config
from moe_jax.errors import import_extra, require
from moe_jax.files import new_folder
from moe_jax.inference import evaluation
from moe_jax.inference.evaluation import Evaluation, window_length
from moe_jax.model import Transformer, count_parameters
from moe_jax.model.counts import expert_bytes
from moe_jax.offload.loading import Loaded, load_for_engine
from moe_jax.offload.usage import write_usage

log = logging.getLogger(__name__)

TRACE_FILE = "trace.parquet"
_SHORT_WINDOW = 256
_MAX_CHECKPOINTS = 12


def _repeated_tokens(model: Transformer, max_tokens: int) -> int:
    """How much text the passes for each k and checkpoint take: more for a model that is cheap."""
    return min(max_tokens, int(np.clip(1e10 / count_parameters(model).active, 1024, 16384)))


def _longest(windows: list[Window]) -> int:
    """A conversation stays whole, even among short windows."""
    return max(_SHORT_WINDOW, *(len(window.tokens) - 1 for window in windows))


def _by_k(loaded: Loaded, windows: list[Window]) -> dict[int, Evaluation]:
    own = loaded.model.moe.top_k
    engine = evaluation.scoring_engine(loaded, _longest(windows))
    results = {}
    for k in np.linspace(1, own, min(own, 8)).round().astype(int).tolist():
        log.info("Scoring with k = %d", k)
        results[k] = evaluation.summarise(evaluation.scored(engine, windows, k))
    return results


def _settling(
    checkpoint: Checkpoint, dtype: DTypeLike | None, windows: list[Window]
) -> Settling | None:
    if not isinstance(checkpoint, SavedStep):
        return None
    saved = [step for step in checkpoint.run.checkpoints.steps() if step <= checkpoint.step]
    if len(saved) < 2:
        return None
    places = np.linspace(0, len(saved) - 1, min(len(saved), _MAX_CHECKPOINTS)).round()
    steps = [saved[int(place)] for place in places]
    choices = []
    for step in steps:
        log.info("Routing at step %d", step)
        earlier = open_checkpoint(checkpoint.run.path, step, checkpoint.moe.backend)
        recorder = Recorder(load_for_engine(earlier, dtype), _longest(windows))
        choices.append(np.concatenate([experts for _, experts, _ in recorder.run(windows)]))
    loads = [measures.count_load(experts, checkpoint.moe.num_experts) for experts in choices]
    agreement = [measures.shared_experts(choices[-1], experts) for experts in choices]
    return Settling(steps, np.array(agreement), np.asarray(routing.entropy(np.array(loads))))


def profile(
    source: Source,
    data: str | Path,
    out: str | Path,
    *,
    max_tokens: int = 50_000,
    seq_len: int | None = None,
    dtype: DTypeLike | None = None,
    step: int | None = None,
    tokenizer: str | None = None,
    backend: Backend | None = None,
    expert_memory: int | str | None = None,
    profile: str | Path | None = None,
    **text: Unpack[TextOptions],
) -> Profile:
    """Writes trace.parquet, usage.json and report.html into `out`, a new or empty folder.

    The other arguments are those of `moe_jax.evaluate`.
    """
    import_extra("sklearn", "analysis")  # Before the long work, not after it.
    checkpoint = open_checkpoint(source, step, backend)
    require(
        checkpoint.model.moe_layers, f"{checkpoint.name} is a dense model, so it has no routing"
    )
    own_tokenizer = tokenizer_of(checkpoint, tokenizer)
    length = window_length(checkpoint, seq_len)
    windows = list(read_windows(text_config(data, **text), own_tokenizer, length, max_tokens))
    with new_folder(out) as folder:
        loaded = load_for_engine(checkpoint, dtype, expert_memory, profile)
        shapes = planned(checkpoint, dtype, jax.sharding.get_mesh())
        repeated = _repeated_tokens(shapes, max_tokens)
        short = resample(windows, own_tokenizer, _SHORT_WINDOW, repeated)
        log.info("Recording the routing of up to %s tokens", f"{max_tokens:,}")
        scores, sample, router_values = record(loaded, windows, length, folder / TRACE_FILE)
        trace = Trace(folder / TRACE_FILE)
        by_k = _by_k(loaded, short)

        log.info("Measuring the trace and the experts")
        domain_load = measures.domain_load(trace)
        load = domain_load.sum(0)
        inputs = sample.inputs.swapaxes(0, 1)
        slots = sorted({max(trace.num_experts, round(load.size * n / 8)) for n in range(1, 9)})
        similarity = [measures.output_similarity(loaded, i, x) for i, x in enumerate(inputs)]
        del loaded  # A run's other checkpoints take its place.
        result = Profile(
            name=checkpoint.name,
            tokenizer=own_tokenizer,
            trace=trace,
            evaluation=scores,
            is_whole=all(window.weight == 1 for window in windows),
            sample=sample,
            router_values=router_values,
            domain_sizes=measures.domain_sizes(trace),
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
