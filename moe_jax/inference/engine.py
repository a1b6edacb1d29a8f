"""Continuous batching: each step decodes one token of every running sequence, and fills up with
prefill. There are few shapes, and none depends on a length."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable

import jax
import numpy as np

from moe_jax.config import Sampling
from moe_jax.errors import RunError, TooLong, require
from moe_jax.inference.block_manager import BlockManager, pages_for
from moe_jax.inference.runner import Batch, Runner
from moe_jax.inference.sampler import sample
from moe_jax.inference.scheduler import Parts, Scheduler
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.steering import Steering, Tables
from moe_jax.model import Transformer
from moe_jax.model.causality import require_tokenwise_routers
from moe_jax.model.mixers import PAGE_SIZE, Places
from moe_jax.offload.cache import ExpertCache
from moe_jax.routing import Routing
from moe_jax.trees import Array

Trial = Callable[[Runner, Batch], None]
Observer = Callable[[Parts, list[Routing]], None]


def _padded_count(count: int) -> int:
    return 1 if count == 1 else max(4, 1 << (count - 1).bit_length())


class Engine:
    """Runs sequences together. A sequence's result does not depend on the others.

    Args:
        model: what to run.
        eos_tokens: those that end a sequence.
        max_batch: how many sequences run at once.
        cache_tokens: the size of the KV cache.
        max_length: of one sequence, as far as the cache allows. By default, the model's context.
        chunk: how many tokens a step with prefill takes.
        shared_chunk: how many of those may be prefill while other sequences decode.
        experts: the cache that has the model's experts, if it has none itself.
        tables: that steer the routers.
        observer: is told of each step's sequences, their place in the batch, and its routing.
    """

    def __init__(
        self,
        model: Transformer,
        eos_tokens: Iterable[int] = (),
        *,
        max_batch: int = 8,
        cache_tokens: int = 16384,
        max_length: int | None = None,
        chunk: int = 256,
        shared_chunk: int | None = None,
        experts: ExpertCache | None = None,
        tables: Tables | None = None,
        observer: Observer | None = None,
    ) -> None:
        require_tokenwise_routers(model)
        pages = pages_for(cache_tokens)
        self.model = model
        self.experts = experts
        self.max_batch = max_batch
        self.cache_tokens = pages * PAGE_SIZE
        wanted_length = max_length or model.config.context or self.cache_tokens
        self.max_length = min(wanted_length, self.cache_tokens)
        self._eos_tokens = frozenset(eos_tokens)
        self._chunk = max(chunk, 2 * max_batch)
        self._observer = observer
        self._tables = jax.device_put(tables)
        self.runner = Runner(
            model,
            pages,
            max_batch,
            records=observer is not None,
            steers=tables is not None,
            experts=experts,
        )
        self.blocks = BlockManager(pages)
        self.scheduler = Scheduler(
            self.blocks,
            max_batch,
            self.max_length,
            self._chunk,
            shared_chunk or self._chunk,
            state_goes_with_row=any(b.mixer.state_spec.per_sequence for b in model.blocks),
        )
        self._current_copy = np.zeros(max_batch, np.int32)  # Of each row's recurrent state.

    def steer(self, tables: Tables) -> None:
        """Changes the values in the tables that it began with."""
        self._tables = jax.device_put(tables)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def failure(self) -> str:
        """Why a sequence may have ended in an error."""
        cause = "its weights may be damaged"
        if self.experts and self.experts.last_error:
            cause = f"the last read error was: {self.experts.last_error}"
        return f"the model's logits are not finite; {cause}"

    def warm_up(self, trial: Trial | None = None) -> None:
        """Compiles every shape."""
        counts = sorted({min(self.max_batch, _padded_count(n + 1)) for n in range(self.max_batch)})
        eos_tokens = self._eos_tokens
        self._eos_tokens = frozenset()
        for count in counts:
            sequences: Iterable[Sequence[None]] = (
                Sequence([0, 0], Sampling(max_tokens=2), True, top_logprobs=1) for _ in range(count)
            )
            collections.deque(self.run(sequences, trial), 0)
        self._eos_tokens = eos_tokens

    def check(self, tokens: list[int], sampling: Sampling) -> None:
        """Refuses a prompt that could never run."""
        model = self.model
        require(tokens, "the prompt is empty")
        if len(tokens) + min(1, sampling.max_tokens) > self.max_length:
            raise TooLong(self.max_length, len(tokens))
        require(
            0 <= min(tokens) <= max(tokens) < model.config.vocab_size,
            f"token ids must be from 0 to {model.config.vocab_size - 1}",
        )
        k = sampling.k
        require(not k or k <= model.moe.top_k, f"k ({k}) is above the model's {model.moe.top_k}")

    def add(self, sequence: Sequence) -> None:
        self.check(sequence.tokens, sequence.sampling)
        self.scheduler.add(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        """Ends a sequence, waiting or running, and frees what it held."""
        sequence.finish_reason = sequence.finish_reason or reason
        self.scheduler.remove(sequence)

    def _batch(self, parts: Parts) -> Batch:
        has_prefill = any(sequence.is_prefilling for sequence in parts)
        size = self._chunk if has_prefill else _padded_count(len(parts))
        tokens, positions, top_k, tenants = np.zeros((4, size), np.int32)
        rows = np.full(size, -1, np.int32)
        in_rollout = np.zeros(size, bool)
        for sequence, part in parts.items():
            end = sequence.cached + part.stop - part.start
            tokens[part] = sequence.tokens[sequence.cached : end]
            positions[part] = range(sequence.cached, end)
            rows[part] = self.scheduler.running[sequence].row
            top_k[part] = sequence.k or self.model.moe.top_k
            tenants[part] = sequence.tenant
            in_rollout[part] = sequence.in_rollout
            sequence.has_begun = True
        places = Places(rows, positions, self.scheduler.page_table(), self._current_copy.copy())
        steering = Steering(self._tables, tenants, in_rollout) if self._tables else None
        return Batch(tokens, places, top_k, steering)

    def _commit(self, parts: Parts) -> None:
        """Only now does a step count, so that running it again before this changes nothing."""
        for sequence, part in parts.items():
            sequence.cached += part.stop - part.start
            self._current_copy[self.scheduler.running[sequence].row] ^= 1

    def _with_unread_experts(self, parts: Parts, records: list[Routing]) -> list[Sequence]:
        """The sequences that needed an expert which could not be read."""
        if not (self.experts and self.experts.unreadable):
            return []
        count = self.model.moe.num_experts
        experts = np.stack([record.computed.experts for record in records if record.computed], 1)
        keys = experts + count * np.arange(len(records))[:, None]
        lost = np.isin(keys, list(self.experts.unreadable)) & (experts >= 0) & (experts < count)
        return [sequence for sequence, part in parts.items() if lost[part].any()]

    def _score_prompts(self, x: jax.Array, parts: Parts) -> None:
        targets = np.zeros(x.shape[1], np.int32)
        spans = {}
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
        if any(sequence.top_logprobs for sequence in spans):
            values, ids = map(np.asarray, self.runner.top_logprobs(x))
            for sequence, span in spans.items():
                rows = (array[span, : sequence.top_logprobs].tolist() for array in (ids, values))
                sequence.prompt_top_logprobs += [
                    dict(zip(*row, strict=True)) for row in zip(*rows, strict=True)
                ]

    def _extend(self, sequence: Sequence, logits: np.ndarray) -> None:
        if not np.isfinite(logits.max()):
            self.finish(sequence, "error")
            return
        sampling = sequence.sampling
        sequence.logits = logits
        sequence.tokens.append(sample(logits, sampling.temperature, sampling.top_p, sequence.rng))
        longest = min(self.max_length, sequence.prompt_length + sampling.max_tokens)
        if sequence.tokens[-1] in self._eos_tokens:
            self.finish(sequence, "stop")
        elif len(sequence.tokens) >= longest:
            self.finish(sequence, "length")

    def step(self, trial: Trial | None = None) -> list[Sequence]:
        """Takes one step. Returns the sequences that got a token or finished.

        `trial` may first run the step's batch in other ways, which leaves no trace in an answer.
        """
        parts = self.scheduler.schedule()
        if not parts:
            return []
        batch = self._batch(parts)
        if trial:
            trial(self.runner, batch)
        x, records = self.runner.run(batch)
        failed = self._with_unread_experts(parts, records)  # Before anything reads them again.
        self._score_prompts(x, parts)
        if self._observer:
            self._observer(parts, records)
        self._commit(parts)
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
            last: Array = x
            if x.shape[1] == self._chunk:  # Only the last token of each needs logits.
                last = np.asarray(x)[:, np.resize(places, _padded_count(len(places)))]
                places = list(range(len(places)))
            logits = np.asarray(self.runner.logits(last))
            for sequence, place in zip(growing, places, strict=True):
                self._extend(sequence, logits[place])
        return caught_up

    def run(self, sequences: Iterable[Sequence], trial: Trial | None = None) -> Generator[Sequence]:
        """Steps until all are finished, taking each when there is room. Yields as `step` does."""
        pending = iter(sequences)
        try:
            while True:
                room = max(0, self.max_batch - len(self.scheduler.waiting))
                for sequence in itertools.islice(pending, room):
                    self.add(sequence)
                if not self.busy:
                    return
                for sequence in self.step(trial):
                    if sequence.finish_reason == "error":
                        raise RunError(self.failure)
                    yield sequence
        finally:
            for sequence in (*self.scheduler.running, *self.scheduler.waiting):
                self.finish(sequence, "stop")
