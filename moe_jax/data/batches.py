"""Cuts tokens into rows and batches. Row n of a run depends on the seed and n alone, so a run
resumes from its step number and each process can read just its own rows."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from moe_jax.data.corpus import Corpus
from moe_jax.data.holdout import Domain
from moe_jax.data.sources import DATA_VERSION
from moe_jax.errors import require
from moe_jax.trees import Array

if TYPE_CHECKING:
    from grain import MapDataset


class Batch(NamedTuple):
    """B rows, or one without that axis."""

    tokens: Array  # [B, S + 1] int32. Position i predicts position i + 1.
    lengths: Array  # [B] int32: how many of a row's S predictions are real.


class Rows(Protocol):
    def __getitem__(self, number: int, /) -> Batch: ...


class Windows:
    """The rows that predict each token of some spans once. A span's last row is padded."""

    def __init__(self, tokens: np.ndarray, spans: Sequence[tuple[int, int]], seq_len: int) -> None:
        self._tokens = tokens
        self._spans = spans
        self._seq_len = seq_len
        counts = [-(-max(0, end - start - 1) // seq_len) for start, end in spans]
        self._firsts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Batch:
        span = int(np.searchsorted(self._firsts, index, side="right")) - 1
        start, end = self._spans[span]
        start += (index - self._firsts[span]) * self._seq_len
        real = self._tokens[start : min(end, start + self._seq_len + 1)]
        row = np.zeros(self._seq_len + 1, np.int32)
        row[: len(real)] = real
        return Batch(row, np.array(len(real) - 1, np.int32))


def _shares(corpus: Corpus, weights: Mapping[str, float]) -> dict[Domain, float]:
    names = [domain.name for domain in corpus.domains]
    unknown = weights.keys() - {*names, "*"}
    unweighted = {d.name for d in corpus.domains if d.boundary > d.start} - weights.keys()
    require(
        not unknown,
        f"data.weights names {min(unknown, default='')!r}; the domains are {names[:20]}",
    )
    require(
        "*" in weights or not unweighted,
        f"data.weights leaves out {min(unweighted, default='')!r}; *=WEIGHT covers all others",
    )
    shares = {domain: weights.get(domain.name, weights.get("*", 0)) for domain in corpus.domains}
    shares = {
        domain: share
        for domain, share in shares.items()
        if share and domain.boundary - domain.start > 1
    }
    require(shares, "data.weights leaves no text to train on")
    return shares


@functools.lru_cache(1024)
def _epoch_seed(seed: int, epoch: int, version: int) -> int:
    """Grain's own is seed + epoch, which gives one seed's second epoch to the next as its first."""
    if version == 1 or epoch == 0:
        return (seed + epoch) % 2**32
    hashed = int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0])
    return hashed | 2**31  # Above the seed of any first epoch.


def training_rows(
    corpus: Corpus,
    seq_len: int,
    seed: int,
    weights: Mapping[str, float] | None = None,
    version: int = DATA_VERSION,
) -> Rows:
    """Training rows without end, in a new order each epoch.

    With `weights`, each domain has epochs of its own, and gives rows in proportion to its weight.
    """
    import grain  # Slow, and only training needs it.

    def endless(domains: Iterable[Domain]) -> MapDataset:
        windows = Windows(corpus.tokens, [(d.start, d.boundary) for d in domains], seq_len)

        def row(number: int) -> Batch:
            epoch, place = divmod(number, len(windows))
            index = grain.experimental.index_shuffle(
                place, max_index=len(windows) - 1, seed=_epoch_seed(seed, epoch, version), rounds=4
            )
            return windows[index]

        return grain.MapDataset.range(sys.maxsize).map(row)

    if not weights:
        return endless(corpus.domains)
    shares = _shares(corpus, weights)
    return grain.MapDataset.mix([endless([domain]) for domain in shares], list(shares.values()))


def read_batch(rows: Iterable[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*rows, strict=True)))
