"""Loss on held-out text, overall and by domain."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from moe_jax.config import Config
from moe_jax.data import Batch, Corpus
from moe_jax.data.batches import rows_of
from moe_jax.data.holdout import Domain
from moe_jax.model import Transformer
from moe_jax.training.program import Program


class _Sample(NamedTuple):
    """Of one domain."""

    name: str
    rows: list[Batch]
    weight: int  # How many predictions all of its held-out text has.


def _evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    picks = np.linspace(0, len(items), min(count, len(items)), endpoint=False, dtype=int)
    return [items[pick] for pick in picks]


def _sample(corpus: Corpus, domain: Domain, config: Config, count: int) -> _Sample:
    """Up to `count` spans of text or rows of conversations, spread evenly over what is held out."""
    if corpus.has_loss is not None:
        rows = rows_of(corpus, [(domain.boundary, domain.end)], config.data)
        answers = int(corpus.has_loss[domain.boundary : domain.end].sum())
        return _Sample(domain.name, [rows[n] for n in _evenly(range(len(rows)), count)], answers)
    tokens = config.validation_sample[1]
    starts = _evenly(range(domain.boundary, domain.end - 1, tokens), count)
    spans = [(start, min(start + tokens + 1, domain.end)) for start in starts]
    rows = rows_of(corpus, spans, config.data)
    return _Sample(
        domain.name, [rows[n] for n in range(len(rows))], domain.end - domain.boundary - 1
    )


class Validation:
    """A fixed sample of held-out text, which the domains share equally."""

    def __init__(self, corpus: Corpus, config: Config, program: Program) -> None:
        self._program = program
        self._batch_size = config.data.batch_size // config.optimizer.microbatches
        domains = [d for d in corpus.domains if d.end - d.boundary > 1]
        quota = -(-config.validation_sample[0] // max(1, len(domains)))
        samples = (_sample(corpus, domain, config, quota) for domain in domains)
        self._domains = [sample for sample in samples if sample.rows]
        self._rows = [row for sample in self._domains for row in sample.rows]

    def _row(self, number: int) -> Batch:
        if number >= len(self._rows):
            return jax.tree.map(np.zeros_like, self._rows[0])
        return self._rows[number]

    def __call__(self, model: Transformer) -> dict:
        """Nats a token. Overall, each domain weighs as much as its held-out text is long."""
        if not self._rows:
            return {}
        program = self._program
        size = self._batch_size
        count = len(self._rows)
        results = [
            jax.device_get(program.losses(model, program.batch(self._row, first, size)))
            for first in range(0, count, size)
        ]
        losses, lengths = np.concatenate(results, axis=1)[:, :count]
        owners = [number for number, sample in enumerate(self._domains) for _ in sample.rows]
        means = np.bincount(owners, losses) / np.bincount(owners, lengths)
        overall = np.average(means, weights=[sample.weight for sample in self._domains])
        by_domain = {d.name: float(mean) for d, mean in zip(self._domains, means, strict=True)}
        return {"validation_loss": float(overall), "domain_loss": by_domain}
