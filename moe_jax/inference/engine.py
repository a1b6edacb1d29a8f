"""Continuous batching: each step decodes one token of every running sequence, and fills up with
prefill."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator

import jax
import numpy as np

from moe_jax.config import Sampling
from moe_jax.errors import RunError, TooLong, require
from moe_jax.inference import device_sampler
from moe_jax.inference.block_manager import BlockManager
from moe_jax.inference.pool import pages_for
from moe_jax.inference.room import room_for, slots_in, window_pages_in
from moe_jax.inference.runner import Batch, Runner
from moe_jax.inference.sampler import draw_on_host
from moe_jax.inference.scheduler import Parts, Scheduler
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.shapes import Shapes, device_budget, padded_count
from moe_jax.inference.steering import Steering, Tables
from moe_jax.model import Transformer
from moe_jax.model.causality import require_tokenwise_routers
from moe_jax.model.mixers import PAGE_SIZE, Places, Room
from moe_jax.offload.cache import ExpertCache
from moe_jax.parallel.mesh import only_on_mesh
from moe_jax.routing import Routing

Trial = Callable[[Runner, Batch], None]
Observer = Callable[[Parts, list[Routing]], None]


class Engine:
    """Runs sequences together. A sequence's result does not depend on the others.

    Args:
        model: what to run.
        eos_tokens: those that end a sequence.
        max_batch: how many sequences run at once.
        cache_tokens: the size of the KV cache.
        room: in place of that, the number of each kind of pages and of slots.
        max_length: of one sequence, as far as the cache allows. By default, the model's context.
        chunk: the most tokens in a step. By default, what suits the device.
        shared_chunk: how many of those may be prefill while other sequences decode.
        prefix_cache: whether to reuse the keys and values of tokens that it has seen before.
        records: whether sequences may ask for their experts. An observer implies it.
        keeps_inputs: whether the routing records have each router's inputs, which are large.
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
        room: Room | None = None,
        max_length: int | None = None,
        chunk: int | None = None,
        shared_chunk: int | None = None,
        prefix_cache: bool = False,
        records: bool = False,
        keeps_inputs: bool = True,
        experts: ExpertCache | None = None,
        tables: Tables | None = None,
        observer: Observer | None = None,
    ) -> None:
        require_tokenwise_routers(model)
        chunk = chunk or device_budget(experts=experts).chunk
        room = room or room_for(model, pages_for(cache_tokens), max_batch, chunk, prefix_cache)
        pages = room.pages
        self.model = model
        self.experts = experts
        self.max_batch = max_batch
        self.cache_tokens = pages * PAGE_SIZE
        wanted_length = max_length or model.config.context or self.cache_tokens
        self.max_length = min(wanted_length, self.cache_tokens)
        self.eos_tokens = frozenset(i for i in eos_tokens if i < model.config.vocab_size)
        self.records = records or observer is not None
        is_static = any(block.mixer.reads_whole_table(model.config.dtype) for block in model.blocks)
        chunk = min(chunk, self.cache_tokens)
        self._shapes = Shapes(max_batch, chunk, pages_for(self.max_length), is_static)
        self._observer = observer
        self.runner = Runner(
            model,
            room,
            records=self.records,
            keeps_inputs=keeps_inputs,
            steers=tables is not None,
            experts=experts,
        )
        self._tables = self.runner.put(tables)
        self._has_prefix_cache = prefix_cache
        self.blocks = BlockManager(
            pages,
            self.runner.copy_page if prefix_cache else None,
            window_pages_in(room, model, self._shapes.chunk),
            slots_in(room),
        )
        self.scheduler = Scheduler(
            self.blocks,
            max_batch,
            self.max_length,
            self._shapes.chunk,
            shared_chunk or self._shapes.chunk,
        )

    def steer(self, tables: Tables) -> None:
        """Changes the values in the tables that it began with."""
        self._tables = self.runner.put(tables)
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
        shapes = self._shapes
        for count in shapes.counts:
            sequences: Iterable[Sequence[None]] = (
                Sequence([0, 0], sampling, True, top_logprobs=1) for _ in range(count)
            )
            collections.deque(self.run(sequences, trial), 0)
        for size, width in itertools.product(shapes.sizes, shapes.widths):
            batch = self._batch({}, size, width)
            if trial:
                trial(self.runner, batch)
            x, records = self.runner.run(batch)
            if not self.runner.is_on_host:
                self._warm_up_after_blocks(x, records)
        if self._has_prefix_cache:
            self.runner.copy_page(0, 0)
        self.blocks.forget_prefixes()

    def _warm_up_after_blocks(self, x: jax.Array, records: list[Routing]) -> None:
        """What a step of this size may compile on an accelerator, once its blocks have run."""
        size = x.shape[1]
        self.runner.fetch(records)
        for count in self._shapes.counts:
            last = self.runner.take_tokens(x, np.zeros(padded_count(count), int))
            with only_on_mesh(self.runner.mesh):
                device_sampler.warm_up(self.runner.logits(last))
        if size in self._shapes.scoring_sizes:
            self.runner.log_probs(x, np.zeros(size, np.int32))
            self.runner.top_logprobs(x)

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

    def _batch(self, parts: Parts, size: int, width: int) -> Batch:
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
        pages = self.scheduler.page_table()[:, :width]
        in_windows = self.scheduler.window_table()
        in_windows = None if in_windows is None else in_windows[:, :width]
        places = Places(rows, positions, pages, in_windows, self.scheduler.runs(parts, size))
        steering = Steering(self._tables, tenants, in_rollout) if self._tables else None
        return Batch(tokens, places, top_k, steering)

    def _commit(self, parts: Parts) -> None:
        """Only now does a step count, so that running it again before this changes nothing."""
        for sequence, part in parts.items():
            self.blocks.advance(sequence, part.stop - part.start)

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

    def _stop_tokens(self, sequence: Sequence) -> set[int]:
        sampling = sequence.sampling
        return {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self.eos_tokens)}

    @contextlib.contextmanager
    def _ending_on_error(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except RunError as error:  # Its constraint has reached a limit.
            sequence.failure = str(error)
            self.finish(sequence, "error")

    def _sample(self, logits: jax.Array, sequences: dict[int, Sequence]) -> None:
        """Gives each sequence a token, from its row of the logits."""
        rows = {}
        for row, sequence in sequences.items():
            with self._ending_on_error(sequence):
                stop_tokens = self._stop_tokens(sequence)
                adjustments = sequence.sampler.adjustments(stop_tokens, logits.shape[1])
                rows[row] = sequence.sampler, adjustments
        if self.runner.is_on_host:
            tokens = draw_on_host(np.asarray(logits), rows, self.model.moe.backend)
        else:
            with only_on_mesh(self.runner.mesh):
                tokens = device_sampler.draw_on_device(logits, rows)
        for row in rows:
            sequence = sequences[row]
            sequence.drawn_from = logits, row
            with self._ending_on_error(sequence):
                self._extend(sequence, tokens[row])

    def _extend(self, sequence: Sequence, token: int) -> None:
        if token < 0:
            self._fail(sequence)
            return
        sampling = sequence.sampling
        sequence.sampler.accept(token)
        sequence.tokens.append(token)
        longest = min(self.max_length, sequence.prompt_length + sampling.max_tokens)
        if token in self._stop_tokens(sequence):
            self.finish(sequence, "stop")
        elif len(sequence.tokens) >= longest:
            self.finish(sequence, "length")

    def _queue_logits(
        self, x: jax.Array, parts: Parts
    ) -> tuple[jax.Array | None, dict[int, Sequence]]:
        """The logits of the sequences that get a token in this step, and whose each row is."""
        growing = {
            part.stop - 1: sequence
            for sequence, part in parts.items()
            if sequence.sampling.max_tokens
            and sequence.cached + part.stop - part.start == len(sequence.tokens)
        }
        if not growing:
            return None, {}
        if not any(sequence.is_prefilling for sequence in parts):
            return self.runner.logits(x), growing
        last = self.runner.take_tokens(x, np.resize(list(growing), padded_count(len(growing))))
        return self.runner.logits(last), dict(enumerate(growing.values()))

    def step(self, trial: Trial | None = None) -> list[Sequence]:
        """Takes one step. Returns the sequences that got a token or finished.

        `trial` may first run the step's batch in other ways, which leaves no trace in an answer.
        """
        parts = self.scheduler.schedule()
        if not parts:
            return []
        batch = self._batch(parts, self._shapes.size_for(parts), self._shapes.width_for(parts))
        if trial:
            trial(self.runner, batch)
        x, records = self.runner.run(batch)
        logits, rows = self._queue_logits(x, parts)  # Before the host's own work.
        records = self.runner.fetch(records)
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
        if logits is not None:
            self._sample(logits, {row: s for row, s in rows.items() if not s.finish_reason})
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
