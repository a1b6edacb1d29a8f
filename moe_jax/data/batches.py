"""The order of a run's rows. Row n of a run depends on the seed and n alone, so a run
resumes from its step number and each process can read just its own rows."""

import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from moe_jax.config import DataConfig
from moe_jax.data.corpus import Corpus
from moe_jax.data.holdout import Domain
from moe_jax.data.packing import Packed, examples_within
from moe_jax.data.rows import Batch, CountedRows, Rows, Windows
from moe_jax.data.sources import DATA_VERSION
from moe_jax.errors import require

if TYPE_CHECKING:
    from grain import MapDataset


log = logging.getLogger(__name__)


def rows_of(corpus: Corpus, spans: Sequence[tuple[int, int]], data: DataConfig) -> CountedRows:
    """For those spans of the corpus's tokens."""
    if corpus.has_conversations:
        return Packed(corpus, spans, data.seq_len)
    separator = corpus.separator if data.document_masks else None
    return Windows(corpus.tokens, spans, data.seq_len, separator)


def _report_too_long(corpus: Corpus, seq_len: int) -> None:
    lengths = np.diff(examples_within(corpus, [(0, len(corpus.tokens))])) - 1
    if too_long := np.count_nonzero(lengths > seq_len):
        log.warning(
            "Left out %s of %s conversations, which are longer than data.seq_len (%d). "
            "The longest needs %d",
            *(f"{too_long:,}", f"{len(lengths):,}", seq_len, lengths.max()),
        )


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


def training_rows(corpus: Corpus, data: DataConfig, seed: int, version: int = DATA_VERSION) -> Rows:
    """Training rows without end, in a new order each epoch.

    With `data.weights`, each domain has epochs of its own, and gives rows in proportion to those.
    """
    import grain  # Slow, and only training needs it.

    def endless(domains: Sequence[Domain]) -> MapDataset:
        windows = rows_of(corpus, [(d.start, d.boundary) for d in domains], data)
        require(
            len(windows),
            f"every conversation in {domains[0].name} is longer than data.seq_len ({data.seq_len})",
        )
        if corpus.has_conversations and not weights:
            steps = -(-len(windows) // data.batch_size)
            log.info("Packed rows: %s. Steps in an epoch: %s", f"{len(windows):,}", f"{steps:,}")

        def row(number: int) -> Batch:
            epoch, place = divmod(number, len(windows))
            index = grain.experimental.index_shuffle(
                place, max_index=len(windows) - 1, seed=_epoch_seed(seed, epoch, version), rounds=4
            )
            return windows[index]

        return grain.MapDataset.range(sys.maxsize).map(row)

    weights = data.domain_weights
    if corpus.has_conversations:
        _report_too_long(corpus, data.seq_len)
    if not weights:
        return endless(corpus.domains)
    shares = _shares(corpus, weights)
    return grain.MapDataset.mix([endless([domain]) for domain in shares], list(shares.values()))
