"""Loss on held-out text, overall and by domain."""

import jax
import numpy as np

from moe_jax.config import Config
from moe_jax.data import Batch, Corpus, Windows, read_batch
from moe_jax.model import Transformer
from moe_jax.training.step import row_losses


@jax.jit
def _losses(model: Transformer, batch: Batch) -> jax.Array:
    return row_losses(model, batch)[0]


class Validation:
    """A fixed sample of about `eval_batches` batches, spread evenly over each domain's rows."""

    def __init__(self, corpus: Corpus, config: Config) -> None:
        self._domains = [d for d in corpus.domains if d.end - d.boundary > 1]
        self._batch_size = config.data.batch_size // config.optimizer.microbatches
        quota = -(-config.eval_batches * config.data.batch_size // max(1, len(self._domains)))
        self._rows: list[Batch] = []
        self._owners: list[int] = []
        for number, domain in enumerate(self._domains):
            windows = Windows(corpus.tokens, [(domain.boundary, domain.end)], config.data.seq_len)
            picked = np.linspace(
                0, len(windows), min(quota, len(windows)), endpoint=False, dtype=int
            )
            self._rows += [windows[index] for index in picked]
            self._owners += [number] * len(picked)

    def __call__(self, model: Transformer) -> dict:
        """Nats a token. Overall, each domain weighs as much as its held-out text is long."""
        if not self._rows:
            return {}
        size = self._batch_size
        padding = [Batch(self._rows[0].tokens, np.int32(0))] * (-len(self._rows) % size)
        rows = self._rows + padding
        batches = (read_batch(rows[i : i + size]) for i in range(0, len(rows), size))
        losses = np.concatenate([_losses(model, batch) for batch in batches])[: len(self._rows)]
        tokens = np.bincount(self._owners, [row.lengths for row in self._rows])
        means = np.bincount(self._owners, losses) / tokens
        overall = np.average(means, weights=[d.end - d.boundary - 1 for d in self._domains])
        by_domain = {d.name: float(mean) for d, mean in zip(self._domains, means, strict=True)}
        return {"validation_loss": float(overall), "domain_loss": by_domain}
