"""Loss on held-out text, overall and by domain."""

import jax
import numpy as np

from moe_jax.config import Config
from moe_jax.data import Batch, Corpus, Windows
from moe_jax.data.holdout import Domain
from moe_jax.model import Transformer
from moe_jax.training.program import Program


def _spans(domain: Domain, count: int, tokens: int) -> list[tuple[int, int]]:
    """Up to `count` spans that each predict `tokens`, spread evenly over the held-out text."""
    starts = range(domain.boundary, domain.end - 1, tokens)
    picks = np.linspace(0, len(starts), min(count, len(starts)), endpoint=False, dtype=int)
    return [(starts[pick], min(starts[pick] + tokens + 1, domain.end)) for pick in picks]


class Validation:
    """A fixed sample of held-out text, which the domains share equally."""

    def __init__(self, corpus: Corpus, config: Config, program: Program) -> None:
        self._program = program
        data = config.data
        self._batch_size = data.batch_size // config.optimizer.microbatches
        self._padding = Batch(np.zeros(data.seq_len + 1, np.int32), np.zeros((), np.int32))
        self._domains = [d for d in corpus.domains if d.end - d.boundary > 1]
        spans, span_tokens = config.validation_sample
        quota = -(-spans // max(1, len(self._domains)))
        self._windows = [
            Windows(corpus.tokens, _spans(domain, quota, span_tokens), data.seq_len)
            for domain in self._domains
        ]
        self._sample = [
            (domain, index)
            for domain, rows in enumerate(map(len, self._windows))
            for index in range(rows)
        ]

    def _row(self, number: int) -> Batch:
        if number >= len(self._sample):
            return self._padding
        domain, index = self._sample[number]
        return self._windows[domain][index]

    def __call__(self, model: Transformer) -> dict:
        """Nats a token. Overall, each domain weighs as much as its held-out text is long."""
        if not self._sample:
            return {}
        program = self._program
        size = self._batch_size
        count = len(self._sample)
        results = [
            jax.device_get(program.losses(model, program.batch(self._row, first, size)))
            for first in range(0, count, size)
        ]
        losses, lengths = np.concatenate(results, axis=1)[:, :count]
        owners = [domain for domain, _ in self._sample]
        means = np.bincount(owners, losses) / np.bincount(owners, lengths)
        overall = np.average(means, weights=[d.end - d.boundary - 1 for d in self._domains])
        by_domain = {d.name: float(mean) for d, mean in zip(self._domains, means, strict=True)}
        return {"validation_loss": float(overall), "domain_loss": by_domain}
