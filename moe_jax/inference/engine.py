"""Continuous batching: each step takes one token of every sequence that is being continued, and
fills up with the prompts that wait. There are few shapes, and none depends on a length."""

import collections
import dataclasses
import heapq
import zlib
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np

from moe_jax.config import Sampling, require
from moe_jax.errors import RunError
from moe_jax.inference.expert_cache import ExpertCache
from moe_jax.inference.runner import Routed, Runner
from moe_jax.inference.sampling import sample
from moe_jax.model import Transformer
from moe_jax.model.cache import PAGE_SIZE, Places


@dataclasses.dataclass(eq=False)
class Sequence:
    """A prompt, what is wanted of it, and how far that has come."""

    tokens: list[int]  # The prompt, then what has been generated.
    sampling: Sampling
    scores_prompt: bool = False
    owner: Any = None  # For the caller's own use.
    alternatives: int = 0  # How many of the likeliest tokens to keep at each scored place.
    repeat: int = 0  # Copies of a prompt that differ in this get different draws from one seed.

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.cached = 0  # How many tokens the model has seen.
        self.prompt_log_probs: list[float] = []  # Of each token but the first, if it is scored.
        self.prompt_alternatives: list[dict[int, float]] = []
        self.logits: np.ndarray | None = None  # That the last token was drawn from.
        self.finish_reason: str | None = None  # "stop", "length" or "error"
        seed = self.sampling.seed  # With the prompt, so that other prompts' draws are independent.
        prompt = zlib.crc32(repr(self.tokens).encode()) if seed is not None else 0
        self.rng = np.random.default_rng(None if seed is None else [seed, prompt, self.repeat])

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _padded_count(count: int) -> int:
    return 1 if count == 1 else max(4, 1 << (count - 1).bit_length())


class Engine:
    """Runs sequences together. A sequence's result does not depend on the others.

    Args:
        model: what to run.
        end_tokens: those that end a sequence.
        max_batch: how many sequences run at once.
        cache_tokens: the size of the KV cache. A sequence waits until its longest possible length
            has room there, so none is ever evicted.
        chunk: how many tokens a step takes while a prompt is being read.
        shared_chunk: how many of those may be a prompt's while other sequences are being continued.
        experts: the cache that has the model's experts, if it has none itself.
        observer: is told of each step's sequences, their place in the batch, and its routing.
    """

    def __init__(
        self, model: Transformer, end_tokens: Iterable[int] = (), *,
        max_batch: int = 8, cache_tokens: int = 16384, chunk: int = 256,
        shared_chunk: int | None = None, experts: ExpertCache | None = None,
        observer: Callable[[dict[Sequence, slice], list[Routed]], None] | None = None,
    ) -> None:  # fmt: skip
        pages = _pages_for(cache_tokens)
        self.model, self.cache_tokens = model, pages * PAGE_SIZE
        self.max_length = min(model.config.context or self.cache_tokens, self.cache_tokens)
        self._end_tokens, self._chunk = frozenset(end_tokens), max(chunk, 2 * max_batch)
        self._runner, self._observer = Runner(model, pages, observer is not None, experts), observer
        self.experts, self._shared_chunk = experts, shared_chunk or self._chunk
        self._waiting: collections.deque[Sequence] = collections.deque()
        self._rows: dict[Sequence, int] = {}  # The running ones, oldest first.
        self._table = np.full((max_batch, _pages_for(self.max_length)), -1, np.int32)
        # A heap, so that the lowest pages are used again before fresh memory is touched.
        self._free_pages = list(range(pages))

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._waiting)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._rows)

    @property
    def cached_tokens(self) -> int:
        """The room of the pages in use."""
        return self.cache_tokens - PAGE_SIZE * len(self._free_pages)

    @property
    def failure(self) -> str:
        """Why a sequence may have ended in an error."""
        read = self.experts and self.experts.last_error
        return "the model's logits are not finite; " + (
            f"the last read error was: {read}" if read else "its weights may be damaged"
        )

    def warm_up(self) -> None:
        """Compiles every shape."""
        counts = sorted(
            {min(len(self._table), _padded_count(n + 1)) for n in range(len(self._table))}
        )
        ends, self._end_tokens = self._end_tokens, frozenset()
        for count in counts:
            sequences = (
                Sequence([0, 0], Sampling(max_tokens=2), True, alternatives=1) for _ in range(count)
            )
            collections.deque(self.run(sequences), 0)
        self._end_tokens = ends

    def check(self, sequence: Sequence) -> None:
        """Refuses a sequence that could never run."""
        tokens, model = sequence.tokens, self.model
        require(tokens, "the prompt is empty")
        require(
            len(tokens) + (sequence.sampling.max_tokens > 0) <= self.max_length,
            f"the prompt has {len(tokens):,} tokens, and the context holds {self.max_length:,}",
        )
        require(
            0 <= min(tokens) <= max(tokens) < model.config.vocab_size,
            f"token ids must be from 0 to {model.config.vocab_size - 1}",
        )
        k = sequence.sampling.k
        require(not k or k <= model.moe.top_k, f"k ({k}) is above the model's {model.moe.top_k}")

    def add(self, sequence: Sequence) -> None:
        self.check(sequence)
        self._waiting.append(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        """Ends a sequence, waiting or running, and frees what it held."""
        sequence.finish_reason = sequence.finish_reason or reason
        if sequence in self._rows:
            pages = self._table[self._rows.pop(sequence)]
            for page in pages[pages >= 0].tolist():
                heapq.heappush(self._free_pages, page)
            pages[:] = -1
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def _longest(self, sequence: Sequence) -> int:
        return min(self.max_length, sequence.prompt_length + sequence.sampling.max_tokens)

    def _admit(self) -> None:
        while self._waiting and len(self._rows) < len(self._table):
            promised = sum(_pages_for(self._longest(s)) for s in (*self._rows, self._waiting[0]))
            if promised * PAGE_SIZE > self.cache_tokens:
                return
            row = min(set(range(len(self._table))) - set(self._rows.values()))
            self._rows[self._waiting.popleft()] = row

    def _choose(self) -> dict[Sequence, slice]:
        """Which sequences take part in this step, and where in the batch their tokens are."""
        continued = sum(sequence.cached >= sequence.prompt_length for sequence in self._rows)
        parts, used = {}, 0
        room = min(self._chunk, continued + self._shared_chunk) if continued else self._chunk
        for sequence in sorted(self._rows, key=lambda s: s.cached < s.prompt_length):
            count = min(len(sequence.tokens) - sequence.cached, room - used)
            if count:
                parts[sequence], used = slice(used, used + count), used + count
        return parts

    def _inputs(self, parts: dict[Sequence, slice]) -> tuple[np.ndarray, Places, np.ndarray]:
        reads_prompt = any(sequence.cached < sequence.prompt_length for sequence in parts)
        size = self._chunk if reads_prompt else _padded_count(len(parts))
        tokens, rows, positions, top_k = np.zeros((4, size), np.int32)
        rows[:] = -1
        for sequence, part in parts.items():
            row, start = self._rows[sequence], sequence.cached
            end = start + part.stop - part.start
            tokens[part], rows[part], positions[part] = (
                sequence.tokens[start:end],
                row,
                range(start, end),
            )
            top_k[part] = sequence.sampling.k or self.model.moe.top_k
            for index in range(_pages_for(start), _pages_for(end)):
                self._table[row, index] = heapq.heappop(self._free_pages)
        return tokens, Places(rows, positions, self._table.copy()), top_k

    def _score_prompts(self, x: Any, parts: dict[Sequence, slice]) -> None:
        targets, spans = np.zeros(x.shape[1], np.int32), {}
        for sequence, part in parts.items():
            first = sequence.cached + 1
            following = sequence.tokens[first : first + part.stop - part.start]
            if sequence.scores_prompt and following:
                spans[sequence] = slice(part.start, part.start + len(following))
                targets[spans[sequence]] = following
        if spans:
            log_probs = np.asarray(self._runner.log_probs(x, targets))
            for sequence, span in spans.items():
                sequence.prompt_log_probs += log_probs[span].tolist()
        if any(sequence.alternatives for sequence in spans):
            values, ids = map(np.asarray, self._runner.alternatives(x))
            for sequence, span in spans.items():
                rows = (array[span, : sequence.alternatives].tolist() for array in (ids, values))
                sequence.prompt_alternatives += [
                    dict(zip(*row, strict=True)) for row in zip(*rows, strict=True)
                ]

    def _extend(self, sequence: Sequence, logits: np.ndarray) -> None:
        if not np.isfinite(logits.max()):
            self.finish(sequence, "error")
            return
        sampling, sequence.logits = sequence.sampling, logits
        sequence.tokens.append(sample(logits, sampling.temperature, sampling.top_p, sequence.rng))
        if sequence.tokens[-1] in self._end_tokens:
            self.finish(sequence, "stop")
        elif len(sequence.tokens) >= self._longest(sequence):
            self.finish(sequence, "length")

    def step(self) -> list[Sequence]:
        """Takes one step. Returns the sequences that got a token or finished."""
        self._admit()
        parts = self._choose()
        if not parts:
            return []
        x, routed = self._runner.run(*self._inputs(parts))
        self._score_prompts(x, parts)
        if self._observer:
            self._observer(parts, routed)
        for sequence, part in parts.items():
            sequence.cached += part.stop - part.start
        caught_up = [sequence for sequence in parts if sequence.cached == len(sequence.tokens)]
        for sequence in caught_up:
            is_new = sequence.cached == sequence.prompt_length
            if is_new and not np.isfinite(sequence.prompt_log_probs).all():
                self.finish(sequence, "error")
            elif not sequence.sampling.max_tokens:
                self.finish(sequence, "length")
        growing = [sequence for sequence in caught_up if not sequence.finish_reason]
        if growing:
            places = [parts[sequence].stop - 1 for sequence in growing]
            if x.shape[1] == self._chunk:  # Only the last token of each needs logits.
                x = np.asarray(x)[:, np.resize(places, _padded_count(len(places)))]
                places = list(range(len(places)))
            logits = np.asarray(self._runner.logits(x))
            for sequence, place in zip(growing, places, strict=True):
                self._extend(sequence, logits[place])
        return caught_up

    def run(self, sequences: Iterable[Sequence]) -> Generator[Sequence]:
        """Steps until all are finished, taking each when there is room. Yields as `step` does."""
        pending = iter(sequences)
        try:
            while True:
                while len(self._waiting) < len(self._table) and (sequence := next(pending, None)):
                    self.add(sequence)
                if not self.busy:
                    return
                for sequence in self.step():
                    if sequence.finish_reason == "error":
                        raise RunError(self.failure)
                    yield sequence
        finally:
            for sequence in (*self._rows, *self._waiting):
                self.finish(sequence, "stop")
