"""Packs whole examples into rows, so that little of each row is padding."""

import bisect
import collections
from collections.abc import Sequence

import numpy as np

from moe_jax.data.corpus import Corpus
from moe_jax.data.rows import Batch


def best_fit(lengths: np.ndarray, room: int) -> list[list[int]]:
    """The numbers of the examples in each row. The longest go first, each into the fullest row that
    has room for it (Ding et al., arXiv:2404.10830)."""
    rows: list[list[int]] = []
    rows_by_space: dict[int, list[list[int]]] = collections.defaultdict(list)
    spaces: list[int] = []  # Sorted, and only those that some row has.
    for number in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[number])
        place = bisect.bisect_left(spaces, length)
        if place == len(spaces):
            space = room
            row: list[int] = []
            rows.append(row)
        else:
            space = spaces[place]
            row = rows_by_space[space].pop()
            if not rows_by_space[space]:
                del spaces[place]
        row.append(number)
        if not rows_by_space[space - length]:
            bisect.insort(spaces, space - length)
        rows_by_space[space - length].append(row)
    return rows


def examples_within(corpus: Corpus, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """[N, 2] where each example in those spans of tokens starts and ends."""
    assert corpus.bounds is not None
    pairs = np.stack([corpus.bounds[:-1], corpus.bounds[1:]], 1)
    return np.concatenate([pairs[slice(*np.searchsorted(corpus.bounds, own))] for own in spans])


class Packed:
    """The rows that hold each example of some spans once. One that fits no row is left out."""

    def __init__(self, corpus: Corpus, spans: Sequence[tuple[int, int]], seq_len: int) -> None:
        self._corpus = corpus
        self._room = seq_len + 1  # A row's last token is only predicted.
        examples = examples_within(corpus, spans)
        self._examples = examples[np.diff(examples)[:, 0] <= self._room]
        self._rows = best_fit(np.diff(self._examples)[:, 0], self._room)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Batch:
        assert self._corpus.has_loss is not None
        tokens, positions = np.zeros((2, self._room), np.int32)
        has_loss = np.zeros(self._room, bool)
        filled = 0
        for start, end in self._examples[self._rows[index]]:
            own = slice(filled, filled + end - start)
            tokens[own] = self._corpus.tokens[start:end]
            has_loss[own] = self._corpus.has_loss[start:end]
            positions[own] = np.arange(end - start)
            filled = own.stop
        has_loss &= positions > 0  # Nothing predicts an example's first token.
        return Batch(tokens, np.array(filled - 1, np.int32), has_loss[1:], positions[:-1])
