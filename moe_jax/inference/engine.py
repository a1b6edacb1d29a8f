"""Continuous batching: each step decodes one token of every running sequence, and fills up with
prefill. There are few shapes, and none depends on a length."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

import jax
import numpy as np

from moe_jax.config import Sampling
from moe_jax.errors import RunError, TooLong, require
from moe_jax.inference.block_manager import BlockManager, pages_for
from moe_jax.inference.runner import Batch, Runner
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


class Budget(NamedTuple):
    """How many tokens a step may take."""

    chunk: int
    shared_chunk: int  # Of prefill, while clients are waiting for the tokens of other sequences.


def device_budget() -> Budget:
    """A CPU's step takes longer with every token. An accelerator's hardly does, up to hundreds."""
    return Budget(256, 32) if jax.default_backend() == "cpu" else Budget(2048, 512)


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
        chunk: the most tokens in a step. By default, what suits the device.
        shared_chunk: how many of those may be prefill while other sequences decode.
        prefix_cache: whether to reuse the keys and values of tokens that it has seen before.
        records: whether sequences may ask for their experts. An observer implies it.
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
        chunk: int | None = None,
        shared_chunk: int | None = None,
        prefix_cache: bool = False,
        records: bool = False,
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
        self.eos_tokens = frozenset(i for i in eos_tokens if i < model.config.vocab_size)
        self.records = records or observer is not None
        self._chunk = max(chunk or device_budget().chunk, 2 * max_batch)
        # Padding costs time too, so a short prefill has a smaller shape.
        self._prefill_sizes = [size for size in (16, 64, 256) if size < self._chunk] + [self._chunk]
        self._observer = observer
        self._tables = jax.device_put(tables)
        self.runner = Runner(
            model,
            pages,
            max_batch,
            records=self.records,
            steers=tables is not None,
            experts=experts,
        )
        is_recurrent = any(block.mixer.state_spec.per_sequence for block in model.blocks)
        self._has_prefix_cache = prefix_cache and not is_recurrent  # That state is not in pages.
        self.blocks = BlockManager(pages, self.runner.copy_page if self._has_prefix_cache else None)
        self.scheduler = Scheduler(
            self.blocks,
            max_batch,
            self.max_length,
            self._chunk,
            shared_chunk or self._chunk,
            state_goes_with_row=is_recurrent,
        )
        self._current_copy = np.zeros(max_batch, np.int32)  # Of each row's recurrent state.

    def steer(self, tables: Tables) -> None:
        """Changes the values in the tables that it began with."""
        self._tables = jax.device_put(tables)
        self.blocks.forget_prefixes()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def _fail(self, sequence: Sequence) -> None:
        """Ends a sequence for which the model did not compute numbers."""
        cause = "its weights may be damaged"
        if self.experts and self.experts.last_error:
            cause = f"the last read error was: {self.experts.last_error}"
        sequence.failure = f"the model's logits are not finite; {cause}"
        self.finish(sequence, "error")
        self.blocks.forget_prefixes()  # Its pages may be damaged too.

    def warm_up(self, trial: Trial | None = None) -> None:
        """Compiles every shape."""
        sampling = Sampling(max_tokens=2, temperature=1.0, seed=0, ignore_eos=True)
        counts = sorted({min(self.max_batch, _padded_count(n + 1)) for n in range(self.max_batch)})
        for count in counts:
            sequences: Iterable[Sequence[None]] = (
                Sequence([0, 0], sampling, True, top_logprobs=1) for _ in range(count)
            )
            collections.deque(self.run(sequences, trial), 0)
        for size in self._prefill_sizes[:-1]:
            batch = self._batch({}, size)
            if trial:
                trial(self.runner, batch)
            self.runner.run(batch)
        if self._has_prefix_cache:
            self.runner.copy_page(0, 0)
        self.blocks.forget_prefixes()

    def check_prompt(self, tokens: list[int], grows: bool) -> None:
        """Refuses a prompt that could never run."""
        vocab_size = self.model.config.vocab_size
        require(tokens, "the prompt is empty")
        if len(tokens) > (self.max_length - 1 if grows else self.max_length):
            raise TooLong(self.max_length, len(tokens))
        in_range = 0 <= min(tokens) <= max(tokens) < vocab_size
        require(in_range, f"token ids must be from 0 to {vocab_size - 1}")

    def check_sampling(self, sampling: Sampling) -> None:
        vocab_size = self.model.config.vocab_size
        for name in ("logit_bias", "stop_token_ids"):
            in_range = max(getattr(sampling, name), default=0) < vocab_size
            require(in_range, f"the token ids of {name} must be from 0 to {vocab_size - 1}")
        self.check_k(sampling.k)

    def check_k(self, k: int | None) -> None:
        top_k = self.model.moe.top_k
        require(not k or k <= top_k, f"k ({k}) is above the model's {top_k} experts a token")

    def check(self, sequence: Sequence) -> None:
        self.check_prompt(sequence.tokens, grows=sequence.sampling.max_tokens > 0)
        self.check_sampling(sequence.sampling)

    def add(self, sequence: Sequence) -> None:
        self.check(sequence)
        self.scheduler.add(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        """Ends a sequence, waiting or running, and frees what it held."""
        sequence.finish_reason = sequence.finish_reason or reason
        self.scheduler.remove(sequence)

    def _batch_size(self, parts: Parts) -> int:
        if not any(sequence.is_prefilling for sequence in parts):
            return _padded_count(len(parts))
        if any(sequence.scores_prompt for sequence in parts):  # Scoring is compiled for one shape.
            return self._chunk
        count = max(part.stop for part in parts.values())
        return next(size for size in self._prefill_sizes if size >= count)

    def _batch(self, parts: Parts, size: int) -> Batch:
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
            self.blocks.advance(sequence, part.stop - part.start)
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

    def _record_experts(self, parts: Parts, records: list[Routing]) -> None:
        wanting = [sequence for sequence in parts if sequence.records_experts]
        if wanting:
            experts = np.stack(jax.device_get([record.experts for record in records]), 1)
            for sequence in wanting:
                known = len(sequence.experts) - sequence.cached  # After an eviction, some are.
                sequence.experts.extend(experts[parts[sequence]][known:].copy())

    def _extend(self, sequence: Sequence, logits: np.ndarray) -> None:
        if not np.isfinite(logits.max()):
            self._fail(sequence)
            return
        sampling = sequence.sampling
        stop_tokens = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self.eos_tokens)}
        sequence.logits = logits
        try:
            token = sequence.sampler.next_token(logits, stop_tokens, self.model.moe.backend)
        except RunError as error:  # Its constraint has reached a limit.
            sequence.failure = str(error)
            self.finish(sequence, "error")
            return
        sequence.tokens.append(token)
        longest = min(self.max_length, sequence.prompt_length + sampling.max_tokens)
        if token in stop_tokens:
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
        batch = self._batch(parts, self._batch_size(parts))
        has_prefill = any(sequence.is_prefilling for sequence in parts)
        if trial:
            trial(self.runner, batch)
        x, records = self.runner.run(batch)
        failed = self._with_unread_experts(parts, records)  # Before anything reads them again.
        self._score_prompts(x, parts)
        self._record_experts(parts, records)
        if self._observer:
            self._observer(parts, records)
        self._commit(parts)
        for sequence in failed:
            self._fail(sequence)
        caught_up = [s for s in parts if s.cached == len(s.tokens) or s in failed]
        for sequence in caught_up:
            is_new = sequence.cached == sequence.prompt_length
            if is_new and not np.isfinite(sequence.prompt_log_probs).all():
                self._fail(sequence)
            elif not sequence.sampling.max_tokens:
                self.finish(sequence, "length")
        growing = [sequence for sequence in caught_up if not sequence.finish_reason]
        if growing:
            places = [parts[sequence].stop - 1 for sequence in growing]
            last: Array = x
            if has_prefill:  # Only the last token of each needs logits.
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
                        raise RunError(sequence.failure)
                    yield sequence
        finally:
            for sequence in (*self.scheduler.running, *self.scheduler.waiting):
                self.finish(sequence, "stop")
