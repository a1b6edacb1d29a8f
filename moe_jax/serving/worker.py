"""The one thread that drives the engine, and hands each sequence's progress to its request."""

import contextlib
import dataclasses
import functools
import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from moe_jax.data import Tokenizer
from moe_jax.inference.engine import Engine
from moe_jax.inference.generator import new_text
from moe_jax.inference.grammar import Grammars
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.text import TextStream
from moe_jax.operations.policies import Policies
from moe_jax.serving.logprobs import Token
from moe_jax.serving.metrics import Metrics

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.05


class Piece(NamedTuple):
    """What one choice has gained in a step."""

    choice: int
    finish_reason: str | None  # Also "error" or "unavailable", which end the whole request.
    text: str = ""
    token: Token | None = None  # Only if log-probabilities are wanted.
    is_eos: bool = False
    generated: int = 0  # So far.
    k: int | None = None


@dataclasses.dataclass
class Choice:
    """The `owner` of a sequence: which answer it is, and where its pieces go."""

    index: int
    scored: bool
    shown: frozenset[int]  # The special tokens whose names its text has.
    deliver: Callable[[Piece], None]
    lot: float  # From 0 to 1. A rollout reaches the lowest first.
    last_time: float  # Of its request's arrival, and then of its last token.
    stream: TextStream | None = None


def _newest_token(sequence: Sequence) -> Token:
    shifted = sequence.logits - sequence.logits.max()
    count = sequence.top_logprobs
    log_probs = shifted - np.log(np.exp(shifted).sum())
    best = np.argpartition(-log_probs, min(count, len(log_probs) - 1))[:count]
    ranked = {int(i): float(log_probs[i]) for i in best[np.argsort(-log_probs[best])]}
    return Token(sequence.tokens[-1], float(log_probs[sequence.tokens[-1]]), ranked)


class Worker:
    """Runs the engine's loop for the request handlers, which may call it from any thread."""

    def __init__(
        self, engine: Engine, policies: Policies | None, tokenizer: Tokenizer, metrics: Metrics
    ) -> None:
        self.engine = engine
        self.policies = policies
        self.grammars = Grammars(tokenizer, engine.model.config.vocab_size, engine.eos_tokens)
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: dict[Sequence, None] = {}  # Oldest first.

    def can_serve(self, tenant: int) -> bool:
        return not self.policies or bool(self.policies.can_serve[tenant])

    def submit(self, sequences: list[Sequence]) -> None:
        self._orders.put(functools.partial(self._add, sequences))

    def cancel(self, sequences: list[Sequence]) -> None:
        self._orders.put(functools.partial(self._end, sequences, "cancelled"))

    def call[Result](self, function: Callable[[], Result]) -> Future[Result]:
        """Has a function called between two steps."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        def order() -> None:
            try:
                future.set_result(function())
            except Exception as error:  # Its caller must hear of it.
                future.set_exception(error)

        self._orders.put(order)
        return future

    def stop(self) -> None:
        self._orders.put(None)

    def _add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._open[sequence] = None
            self.engine.add(sequence)

    def _end(self, sequences: list[Sequence], reason: str) -> None:
        for sequence in sequences:
            if sequence in self._open:
                self.engine.finish(sequence, reason)
                del self._open[sequence]
                self._metrics.count_sequence(sequence)

    def _piece(self, sequence: Sequence) -> Piece:
        choice = sequence.owner
        now = time.perf_counter()
        if sequence.finish_reason == "error":
            log.error("A request failed: %s", sequence.failure)
            return Piece(choice.index, "error")
        is_first = choice.stream is None
        self._metrics.count_token(sequence, now - choice.last_time, is_first)
        choice.last_time = now
        if is_first:
            prompt = sequence.tokens[: sequence.prompt_length]
            choice.stream = TextStream(
                self._tokenizer, prompt, sequence.sampling.stop, choice.shown
            )
        is_eos = sequence.finish_reason == "stop"  # Until its text is searched for stop strings.
        text = new_text(self.engine, sequence, choice.stream)
        generated = len(sequence.tokens) - sequence.prompt_length
        token = _newest_token(sequence) if choice.scored and generated else None
        return Piece(
            choice.index, sequence.finish_reason, text, token, is_eos, generated, sequence.k
        )

    def _apply_policies(self, policies: Policies) -> None:
        oldest = next((sequence for sequence in self._open if not sequence.has_begun), None)
        policies.tick(self.engine, time.perf_counter() - oldest.owner.last_time if oldest else 0)
        for sequence in self._open:
            policies.prepare(sequence, sequence.owner.lot)
        for sequence in [s for s in self._open if not policies.can_serve[s.tenant]]:
            sequence.owner.deliver(Piece(sequence.owner.index, "unavailable"))
            self._end([sequence], "error")

    def _step(self) -> None:
        policies = self.policies
        if policies:
            self._apply_policies(policies)
        trial = policies.rollout.trial if policies and policies.rollout else None
        for sequence in self.engine.step(trial):
            sequence.owner.deliver(self._piece(sequence))
            sequence.drawn_from = None
            if sequence.finish_reason:
                self._end([sequence], sequence.finish_reason)

    def run(self) -> None:
        """Until `stop`. If the engine itself fails, every open request is told so first."""
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    # No more than are there now, or they could keep the next step waiting.
                    for _ in range(max(1, self._orders.qsize())):
                        order = self._orders.get(not self._open, _IDLE_SECONDS)
                        if order is None:
                            return
                        order()
                self._step()
        except Exception:
            for sequence in self._open:
                sequence.owner.deliver(Piece(sequence.owner.index, "error"))
            raise
