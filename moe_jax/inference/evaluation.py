"""Loss and perplexity on any text, read as it is needed."""

import collections
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_jax.checkpoints.loading import (
    Checkpoint,
    Source,
    open_checkpoint,
    tokenizer_of,
)
from moe_jax.config import DataConfig, Sampling
from moe_jax.data import Tokenizer
from moe_jax.data.readers import Document
from moe_jax.data.sources import find_source
from moe_jax.errors import require
from moe_jax.inference.engine import Engine
from moe_jax.inference.loading import Loaded, load_for_engine
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.steering import Tables
from moe_jax.model import with_top_k
from moe_jax.model.cache import PAGE_SIZE

log = logging.getLogger(__name__)

_CHUNK, _MAX_BATCH, _REPORT_SECONDS = 512, 64, 10
_DEFAULT_LENGTH, _MAX_LENGTH = 1024, 1 << 20


class Window(NamedTuple):
    """Part of one document. Each token but the first is predicted from those before it."""

    domain: str
    tokens: list[int]
    continues: bool  # Whether its first token only repeats one of the window before.


class Score(NamedTuple):
    loss: float  # Nats a token.
    perplexity: float
    tokens: int  # How many were predicted.


class Evaluation(NamedTuple):
    overall: Score
    domains: dict[str, Score]


def window_length(checkpoint: Checkpoint, seq_len: int | None) -> int:
    """How many tokens a window predicts. By default, as many as a run was trained on."""
    limit = min(checkpoint.model.context or _MAX_LENGTH, _MAX_LENGTH) - 1
    require(
        seq_len is None or 1 <= seq_len <= limit,
        f"seq_len must be from 1 to {limit:,}, to fit the model's context",
    )
    return seq_len or min(checkpoint.trained_length or _DEFAULT_LENGTH, limit)


def _domain_windows(
    documents: Iterable[Document], tokenizer: Tokenizer, length: int
) -> Iterator[tuple[list[int], bool]]:
    opening = tokenizer.opening
    for document in documents:
        rest: list[int] = []
        continues = False
        for piece in document:
            rest += tokenizer.encode([piece])[0].tolist()
            # A window begins with the opening token, or else with the last one predicted.
            overlap = int(not opening)
            while len(rest) >= length + overlap:
                yield opening + rest[: length + overlap], continues
                rest, continues = rest[length:], True
        if len(opening + rest) > 1:
            yield opening + rest, continues


def _in_turn(
    domains: dict[str, Iterable[Document]], tokenizer: Tokenizer, length: int, limit: int | None
) -> Iterator[Window]:
    left = limit or math.inf
    queue = collections.deque(
        (name, _domain_windows(documents, tokenizer, length)) for name, documents in domains.items()
    )
    while queue and left:
        (name, windows), taken = queue.popleft(), 0
        # Without a limit, a domain is finished first, so that one file is open at a time.
        for tokens, continues in windows:
            tokens = tokens[: int(min(left, length)) + 1]
            yield Window(name, tokens, continues)
            left, taken = left - (len(tokens) - 1), taken + len(tokens) - 1
            if limit and (taken >= length or not left):
                queue.append((name, windows))
                break


def read_windows(
    data: DataConfig, tokenizer: Tokenizer, length: int, max_tokens: int | None = None,
    turns: int = 1,
) -> Iterator[Window]:  # fmt: skip
    """Windows of each domain in turn, so that the first `max_tokens` cover each `turns` times.

    The first is read at once, so that a wrong path is refused before a model is loaded.
    """
    require(max_tokens is None or max_tokens > 0, f"max_tokens must be above 0, got {max_tokens}")
    source = find_source(data)
    if max_tokens:
        length = min(length, -(-max_tokens // (turns * max(1, len(source.domains)))))
    windows = _in_turn(source.domains, tokenizer, length, max_tokens)
    first = list(itertools.islice(windows, 1))
    require(first, f"{source.name} holds no text of two tokens or more")
    return itertools.chain(first, windows)


def split(windows: Iterable[Window]) -> tuple[list[Window], list[Window]]:
    """Windows to fit to, and to hold out: the last quarter of each domain that has two or more."""
    domains = collections.defaultdict(list)
    for window in windows:
        domains[window.domain].append(window)
    cuts = [(own, max(1, 3 * len(own) // 4)) for own in domains.values()]
    return [w for own, cut in cuts for w in own[:cut]], [w for own, cut in cuts for w in own[cut:]]


def scoring_engine(
    loaded: Loaded, length: int, observer: Any = None, tables: Tables | None = None
) -> Engine:
    cache_tokens = 2 * length + _CHUNK + _MAX_BATCH * PAGE_SIZE
    return Engine(
        loaded.model,
        experts=loaded.cache,
        max_batch=_MAX_BATCH,
        cache_tokens=cache_tokens,
        chunk=_CHUNK,
        tables=tables,
        observer=observer,
    )


def scored(engine: Engine, windows: Iterable[Window], k: int | None = None) -> Iterator[Sequence]:
    """Each window as a finished sequence, whose `owner` is that window. It logs its progress."""
    sampling, reported, count = Sampling(max_tokens=0, k=k), time.monotonic(), 0
    for sequence in engine.run(Sequence(w.tokens, sampling, True, w) for w in windows):
        yield sequence
        count += len(sequence.prompt_log_probs)
        if time.monotonic() - reported > _REPORT_SECONDS:
            log.info("%s tokens so far", f"{count:,}")
            reported = time.monotonic()


def summarise(sequences: Iterable[Sequence]) -> Evaluation:
    losses: dict[str, float] = collections.defaultdict(float)
    counts: collections.Counter[str] = collections.Counter()
    for sequence in sequences:
        losses[sequence.owner.domain] -= math.fsum(sequence.prompt_log_probs)
        counts[sequence.owner.domain] += len(sequence.prompt_log_probs)

    def score(loss: float, count: int) -> Score:
        return Score(loss / count, math.exp(min(loss / count, 700)), count)

    domains = {name: score(losses[name], counts[name]) for name in sorted(losses)}
    return Evaluation(score(sum(losses.values()), counts.total()), domains)


def evaluate(
    source: Source, data: str | Path, *, k: int | None = None, seq_len: int | None = None,
    max_tokens: int | None = None, text_field: str = "text", exclude: tuple[str, ...] = (),
    dtype: Any = None, step: int | None = None, tokenizer: str | None = None,
    expert_memory: int | str | None = None, profile: str | Path | None = None,
) -> Evaluation:  # fmt: skip
    """A model's loss and perplexity on text, overall and by domain.

    Args:
        source: a model, or its folder or name as for `moe_jax.load`.
        data: the text, as for `data.path` in training.
        k: how many experts each token gets. By default, the model's own number.
        seq_len: how many tokens a window predicts.
        max_tokens: stop after so many, taken from the domains in turn.
        text_field: the field of a record that holds its text.
        exclude: patterns of files and folders to leave out.
        dtype: to hold the weights in. By default, the checkpoint's.
        step: which of a run's checkpoints to read. By default, the newest.
        tokenizer: "bytes", a hub name or a folder. By default, the model's own.
        expert_memory: a budget such as "600MB". Experts beyond it are read when they are needed.
        profile: a folder from `moe-jax profile`, to decide which experts that budget starts with.
    """
    checkpoint = open_checkpoint(source, step)
    length = window_length(checkpoint, seq_len)
    text = DataConfig(path=str(data), text_field=text_field, exclude=exclude)
    windows = read_windows(text, tokenizer_of(checkpoint, tokenizer), length, max_tokens)
    model, cache = load_for_engine(checkpoint, dtype, expert_memory, profile)
    return summarise(scored(scoring_engine(Loaded(with_top_k(model, k), cache), length), windows))
