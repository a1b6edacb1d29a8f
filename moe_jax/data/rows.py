"""A batch, and the rows of plain text."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from moe_jax.trees import Array


class Batch(NamedTuple):
    """B rows, or one without that axis."""

    tokens: Array  # [B, S + 1] int32. Position i predicts position i + 1.
    lengths: Array  # [B] int32: how many of a row's S predictions are real.
    has_loss: Array | None = None  # [B, S] which predictions count, if not all real ones do.
    positions: Array | None = None  # [B, S] each input's position in its document, if kept apart.


class Rows(Protocol):
    def __getitem__(self, number: int, /) -> Batch: ...


class CountedRows(Rows, Protocol):
    def __len__(self) -> int: ...


def _positions(tokens: np.ndarray, separator: int) -> np.ndarray:
    places = np.arange(len(tokens), dtype=np.int32)
    begins = np.concatenate([[True], tokens[:-1] == separator])
    return places - np.maximum.accumulate(np.where(begins, places, 0))


class Windows:
    """The rows that predict each token of some spans once. A span's last row is padded.

    Given the `separator` that ends each document, rows have positions that keep documents apart.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        spans: Sequence[tuple[int, int]],
        seq_len: int,
        separator: int | None = None,
    ) -> None:
        self._separator = separator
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
        positions = None if self._separator is None else _positions(row[:-1], self._separator)
        return Batch(row, np.array(len(real) - 1, np.int32), None, positions)


def read_batch(rows: Iterable[Batch]) -> Batch:
    fields = zip(*rows, strict=True)
    return Batch._make(None if own[0] is None else np.stack(own) for own in fields)
