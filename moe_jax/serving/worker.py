"""The one thread that drives the engine, and hands each sequence's progress to its request."""

import dataclasses
import logging
import queue
import time
from collections.abc import Callable

import numpy as np

from moe_jax.data import Tokenizer
from moe_jax.inference.engine import Engine, Sequence
from moe_jax.inference.generator import new_text
from moe_jax.inference.text import TextStream
from moe_jax.serving.metrics import Metrics
from moe_jax.serving.protocol import Piece, Token

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Choice:
    """The `owner` of a sequence: which answer it is, and where its pieces go."""

    index: int
    echo: bool
    scored: bool
    deliver: Callable[[Piece], None]
    last_time: float = dataclasses.field(default_factory=time.perf_counter)
    stream: TextStream | None = None


def _newest_token(sequence: Sequence) -> Token:
    assert sequence.logits is not None
    shifted, count = sequence.logits - sequence.logits.max(), sequence.alternatives
    log_probs = shifted - np.log(np.exp(shifted).sum())
    best = np.argpartition(-log_probs, min(count, len(log_probs) - 1))[:count]
    ranked = {int(i): float(log_probs[i]) for i in best[np.argsort(-log_probs[best])]}
    return Token(sequence.tokens[-1], float(log_probs[sequence.tokens[-1]]), ranked)


def _prompt_tokens(sequence: Sequence) -> list[Token]:
    first, *others = sequence.tokens[: sequence.prompt_length]
    alternatives = sequence.prompt_alternatives or [{}] * len(others)
    return [Token(first, None, None), *map(Token, others, sequence.prompt_log_probs, alternatives)]


class Worker:
    """`submit`, `cancel` and `stop` may be called from any thread."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, metrics: Metrics) -> None:
        self.engine, self._tokenizer, self._metrics = engine, tokenizer, metrics
        self._orders: queue.SimpleQueue[tuple[Callable, list[Sequence]] | None] = (
            queue.SimpleQueue()
        )
        self._open: set[Sequence] = set()

    def submit(self, sequences: list[Sequence]) -> None:
        self._orders.put((self._add, sequences))

    def cancel(self, sequences: list[Sequence]) -> None:
        self._orders.put((self._cancel, sequences))

    def stop(self) -> None:
        self._orders.put(None)

    def _add(self, sequence: Sequence) -> None:
        self._open.add(sequence)
        self.engine.add(sequence)

    def _cancel(self, sequence: Sequence) -> None:
        if sequence in self._open:
            self.engine.finish(sequence, "cancelled")
            self._close(sequence)

    def _close(self, sequence: Sequence) -> None:
        self._open.remove(sequence)
        self._metrics.sequences.labels(sequence.finish_reason).inc()

    def _piece(self, sequence: Sequence) -> Piece:
        choice, now, text, tokens = sequence.owner, time.perf_counter(), "", []
        if sequence.finish_reason == "error":
            log.error("A request failed: %s", self.engine.failure)
            return Piece(choice.index, "", [], 0, "error")
        is_first = choice.stream is None
        (self._metrics.first_token if is_first else self._metrics.token).observe(
            now - choice.last_time
        )
        choice.last_time = now
        if is_first:
            prompt = sequence.tokens[: sequence.prompt_length]
            choice.stream = TextStream(self._tokenizer, prompt, sequence.sampling.stop)
            text = self._tokenizer.decode(prompt) if choice.echo else ""
            tokens = _prompt_tokens(sequence) if sequence.scores_prompt else []
        text += new_text(self.engine, sequence, choice.stream)
        generated = len(sequence.tokens) - sequence.prompt_length
        if choice.scored and generated:
            tokens.append(_newest_token(sequence))
        return Piece(choice.index, text, tokens, generated, sequence.finish_reason)

    def run(self) -> None:
        """Until `stop`. If the engine itself fails, every open request is told so first."""
        try:
            while True:
                while not (self.engine.busy and self._orders.empty()):
                    order = self._orders.get()
                    if order is None:
                        return
                    for sequence in order[1]:
                        order[0](sequence)
                for sequence in self.engine.step():
                    sequence.owner.deliver(self._piece(sequence))
                    sequence.logits = None
                    if sequence.finish_reason:
                        self._close(sequence)
        except Exception:
            for sequence in self._open:
                sequence.owner.deliver(Piece(sequence.owner.index, "", [], 0, "error"))
            raise
