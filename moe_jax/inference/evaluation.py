"""Loss and perplexity on any text, read as it is needed."""

import collections
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.loading import Source, open_checkpoint, tokenizer_of
from moe_jax.config import Backend, Sampling
from moe_jax.data.windows import TextOptions, Window, read_windows, text_config
from moe_jax.errors import require
from moe_jax.inference.engine import Engine, Observer
from moe_jax.inference.programs import SCORED_AT_ONCE
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.shapes import device_budget
from moe_jax.inference.steering import Tables
from moe_jax.model import with_top_k
from moe_jax.model.mixers import PAGE_SIZE
from moe_jax.offload.loading import Loaded, load_for_engine
from moe_jax.parallel.mesh import MeshOption

log = logging.getLogger(__name__)

_MAX_BATCH = 64
_REPORT_SECONDS = 10
_DEFAULT_LENGTH = 1024
_MAX_LENGTH = 1 << 20


class Score(NamedTuple):
    loss: float  # Nats a token.
    perplexity: float
    tokens: int  # How many were predicted.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A model's scores on a text. It also unpacks as `overall, domains`."""

    overall: Score
    domains: dict[str, Score]
    window: int  # The most tokens that one window predicted.

    def __iter__(self) -> Iterator[Score | dict[str, Score]]:
        return iter((self.overall, self.domains))


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A float would overflow.


def window_length(checkpoint: Checkpoint, seq_len: int | None) -> int:
    """How many tokens a window predicts. By default, as many as the model was trained on."""
    limit = min(checkpoint.model.context or _MAX_LENGTH, _MAX_LENGTH)
    require(
        seq_len is None or 1 <= seq_len <= limit,
        f"seq_len must be from 1 to {limit:,}, to fit the model's context",
    )
    return seq_len or min(checkpoint.model.trained_length or _DEFAULT_LENGTH, limit)


def scoring_engine(
    loaded: Loaded, length: int, observer: Observer | None = None, tables: Tables | None = None
) -> Engine:
    chunk = max(SCORED_AT_ONCE, device_budget(experts=loaded.cache).chunk)
    cache_tokens = 2 * length + chunk + _MAX_BATCH * PAGE_SIZE
    return Engine(
        loaded.model,
        experts=loaded.cache,
        max_batch=_MAX_BATCH,
        cache_tokens=cache_tokens,
        # A window's last token is only predicted, so it may lie just past the context.
        max_length=length + 1,
        chunk=chunk,
        tables=tables,
        observer=observer,
    )


def scored(engine: Engine, windows: Iterable[Window], k: int | None = None) -> Iterator[Sequence]:
    """Each window as a finished sequence, whose `owner` is that window. It logs its progress."""
    sampling = Sampling(max_tokens=0, k=k)
    reported = time.monotonic()
    count = 0
    for sequence in engine.run(Sequence(w.tokens.tolist(), sampling, True, w) for w in windows):
        yield sequence
        count += len(sequence.prompt_log_probs)
        if time.monotonic() - reported > _REPORT_SECONDS:
            log.info("%s tokens so far", f"{count:,}")
            reported = time.monotonic()


def summarise(sequences: Iterable[Sequence]) -> Evaluation:
    """In a sample, each domain weighs as much in the overall score as it has text."""
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
    longest = 0
    for sequence in sequences:
        window = sequence.owner
        count = np.count_nonzero(window.is_scored)
        loss = -math.fsum(itertools.compress(sequence.prompt_log_probs, window.is_scored))
        totals[window.domain] += window.weight * loss, window.weight * count, count
        longest = max(longest, len(sequence.prompt_log_probs))

    def score(total: np.ndarray) -> Score:
        weighted_loss, weighted_count, count = total.tolist()
        loss = weighted_loss / weighted_count
        return Score(loss, perplexity(loss), int(count))

    domains = {name: score(totals[name]) for name in sorted(totals)}
    return Evaluation(score(np.sum(list(totals.values()), 0)), domains, longest)


def evaluate(
    source: Source,
    data: str | Path,
    *,
    k: int | None = None,
    seq_len: int | None = None,
    max_tokens: int | None = None,
    dtype: DTypeLike | None = None,
    step: int | None = None,
    tokenizer: str | None = None,
    backend: Backend | None = None,
    expert_memory: int | str | None = None,
    profile: str | Path | None = None,
    mesh: MeshOption | None = None,
    **text: Unpack[TextOptions],
) -> Evaluation:
    """A model's loss and perplexity on text, overall and by domain.

    Args:
        source: a model, or its folder or name as for `moe_jax.load`.
        data: the text, as for `data.path` in training.
        k: how many experts each token gets. By default, the model's own number.
        seq_len: how many tokens a window predicts.
        max_tokens: score only so many, sampled from all of the text.
        dtype: to hold the weights in. By default, the checkpoint's.
        step: which of a run's checkpoints to read. By default, the newest.
        tokenizer: "bytes", a hub name or a folder. By default, the model's own.
        backend: "auto", "cpu", "xla" or "mosaic".
        expert_memory: a budget for each device, such as "600MB". Experts beyond it are read when
            they are needed.
        profile: a folder from `moe-jax profile`. It decides which experts that budget starts with,
            or else which of them a mesh replicates.
        mesh: the devices to run on, such as "expert=4,model=2". By default, those of
            `jax.set_mesh`, or else the first.
        **text: `text_field`, `exclude`, `splits` and `special_tokens`, as training's `data` fields.
    """
    checkpoint = open_checkpoint(source, step, backend)
    length = window_length(checkpoint, seq_len)
    own_tokenizer = tokenizer_of(checkpoint, tokenizer)
    windows = read_windows(text_config(data, **text), own_tokenizer, length, max_tokens)
    model, cache = load_for_engine(checkpoint, dtype, expert_memory, profile, mesh=mesh)
    return summarise(scored(scoring_engine(Loaded(with_top_k(model, k), cache), length), windows))
