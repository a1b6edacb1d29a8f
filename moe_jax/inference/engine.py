"""Continuous batching: each step takes one token of every sequence that is being continued, and
fills up with the prompts that wait. There are few shapes, and none depends on a length."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any

import jax
import numpy as np

from moe_jax.config import Sampling
from moe_jax.errors import RunError, require
from moe_jax.inference.admission import Admission, pages_for
from moe_jax.inference.blocks import Batch, Routed
from moe_jax.inference.expert_cache import ExpertCache
from moe_jax.inference.runner import Runner
from moe_jax.inference.sampling import sample
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.steering import Steering, Tables
from moe_jax.model import Transformer
from moe_jax.model.cache import PAGE_SIZE, Places

Parts = dict[Sequence, slice]  # A step's sequences, and where in its batch their tokens are.
Trial = Callable[[Runner, Batch], None]


def _padded_count(count: int) -> int:
    return 1 if count == 1 else max(4, 1 << (count - 1).bit_length())


class Engine:
    """Runs sequences together. A sequence's result does not depend on the others.

    Args:
        model: what to run.
        end_tokens: those that end a sequence.
        max_batch: how many sequences run at once.
        cache_tokens: the size of the KV cache.
        max_length: of one sequence, if it is to be less than the model and the cache allow.
        chunk: how many tokens a step takes while a prompt is being read.
        shared_chunk: how many of those may be a prompt's while other sequences are being continued.
        experts: the cache that has the model's experts, if it has none itself.
        tables: that steer the routers. With them, an expert's non-finite output is left out.
        observer: is told of each step's sequences, their place in the batch, and its routing.
    """

    def __init__(
        self, model: Transformer, end_tokens: Iterable[int] = (), *,
        max_batch: int = 8, cache_tokens: int = 16384, max_length: int | None = None,
        chunk: int = 256, shared_chunk: int | None = None, experts: ExpertCache | None = None,
        tables: Tables | None = None, observer: Callable[[Parts, list[Routed]], None] | None = None,
    ) -> None:  # fmt: skip
        pages = pages_for(cache_tokens)
        self.model, self.cache_tokens, self.max_batch = model, pages * PAGE_SIZE, max_batch
        self.max_length = min(filter(None, (model.config.context, self.cache_tokens, max_length)))
        self._end_tokens, self._chunk = frozenset(end_tokens), max(chunk, 2 * max_batch)
        self.runner = Runner(model, pages, observer is not None, tables is not None, experts)
        self.experts, self._shared_chunk = experts, shared_chunk or self._chunk
        self.admission = Admission(max_batch, pages, self.max_length)
        self._observer, self._tables = observer, jax.device_put(tables)

    def steer(self, tables: Tables) -> None:
        """Changes the values in the tables that it began with."""
        self._tables = jax.device_put(tables)

    @property
    def busy(self) -> bool:
        return bool(self.admission.rows or self.admission.waiting)

    @property
    def failure(self) -> str:
        """Why a sequence may have ended in an error."""
        read = self.experts and self.experts.last_error
        return "the model's logits are not finite; " + (
            f"the last read error was: {read}" if read else "its weights may be damaged"
        )

    def warm_up(self, trial: Trial | None = None) -> None:
        """Compiles every shape."""
        counts = sorted({min(self.max_batch, _padded_count(n + 1)) for n in range(self.max_batch)})
        ends, self._end_tokens = self._end_tokens, frozenset()
        for count in counts:
            sequences = (
                Sequence([0, 0], Sampling(max_tokens=2), True, alternatives=1) for _ in range(count)
            )
            collections.deque(self.run(sequences, trial), 0)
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
        self.admission.add(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        """Ends a sequence, waiting or running, and frees what it held."""
        sequence.finish_reason = sequence.finish_reason or reason
        self.admission.remove(sequence)

    def _choose(self) -> Parts:
        reading = [sequence for sequence in self.admission.rows if sequence.is_reading]
        continued = [sequence for sequence in self.admission.rows if not sequence.is_reading]
        parts, used = {}, 0
        room = min(self._chunk, len(continued) + self._shared_chunk) if continued else self._chunk
        for sequence in continued + reading:
            count = min(len(sequence.tokens) - sequence.cached, room - used)
            if count:
                parts[sequence], used = slice(used, used + count), used + count
        if reading:
            self.admission.pass_turn(reading[0].group)
        return parts

    def _batch(self, parts: Parts) -> Batch:
        reads = any(sequence.is_reading for sequence in parts)
        size = self._chunk if reads else _padded_count(len(parts))
        tokens, rows, positions, top_k, tenants = np.zeros((5, size), np.int32)
        rows[:], alphas = -1, np.zeros(size, np.float32)
        for sequence, part in parts.items():
            start, end = sequence.cached, sequence.cached + part.stop - part.start
            tokens[part], positions[part] = sequence.tokens[start:end], range(start, end)
            rows[part] = self.admission.rows[sequence]
            top_k[part] = sequence.k or self.model.moe.top_k
            tenants[part], alphas[part], sequence.has_begun = sequence.tenant, sequence.alpha, True
            self.admission.grow(sequence, end)
        steering = self._tables and Steering(self._tables, tenants, alphas)
        return Batch(tokens, Places(rows, positions, self.admission.table.copy()), top_k, steering)

    def _with_unread_experts(self, parts: Parts, routed: list[Routed]) -> list[Sequence]:
        """The sequences that needed an expert which could not be read."""
        if not (self.experts and self.experts.unreadable):
            return []
        experts = np.stack([layer.experts for layer in routed], 1)
        keys = experts + self.model.moe.num_experts * np.arange(len(routed))[:, None]
        lost = np.isin(keys, list(self.experts.unreadable)) & (experts >= 0)
        return [sequence for sequence, part in parts.items() if lost[part].any()]

    def _score_prompts(self, x: Any, parts: Parts) -> None:
        targets, spans = np.zeros(x.shape[1], np.int32), {}
        for sequence, part in parts.items():
            first = sequence.cached + 1
            following = sequence.tokens[first : first + part.stop - part.start]
            if sequence.scores_prompt and following:
                spans[sequence] = slice(part.start, part.start + len(following))
                targets[spans[sequence]] = following
        if spans:
            log_probs = np.asarray(self.runner.log_probs(x, targets))
            for sequence, span in spans.items():
                sequence.prompt_log_probs += log_probs[span].tolist()
        if any(sequence.alternatives for sequence in spans):
            values, ids = map(np.asarray, self.runner.alternatives(x))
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
        elif len(sequence.tokens) >= self.admission.longest(sequence):
            self.finish(sequence, "length")

    def step(self, trial: Trial | None = None) -> list[Sequence]:
        """Takes one step. Returns the sequences that got a token or finished.

        `trial` may first run the step's batch in other ways, which leaves no trace in an answer.
        """
        self.admission.admit()
        parts = self._choose()
        if not parts:
            return []
        batch = self._batch(parts)
        if trial:
            trial(self.runner, batch)
        x, routed = self.runner.run(batch)
        failed = self._with_unread_experts(parts, routed)  # Before anything reads them again.
        self._score_prompts(x, parts)
        if self._observer:
            self._observer(parts, routed)
        for sequence, part in parts.items():
            sequence.cached += part.stop - part.start
        for sequence in failed:
            self.finish(sequence, "error")
        caught_up = [s for s in parts if s.cached == len(s.tokens) or s in failed]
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
            logits = np.asarray(self.runner.logits(x))
            for sequence, place in zip(growing, places, strict=True):
                self._extend(sequence, logits[place])
        return caught_up

    def run(self, sequences: Iterable[Sequence], trial: Trial | None = None) -> Generator[Sequence]:
        """Steps until all are finished, taking each when there is room. Yields as `step` does."""
        pending = iter(sequences)
        try:
            while True:
                for sequence in itertools.islice(
                    pending, max(0, self.max_batch - len(self.admission.waiting))
                ):
                    self.add(sequence)
                if not self.busy:
                    return
                for sequence in self.step(trial):
                    if sequence.finish_reason == "error":
                        raise RunError(self.failure)
                    yield sequence
        finally:
            for sequence in (*self.admission.rows, *self.admission.waiting):
                self.finish(sequence, "stop")
