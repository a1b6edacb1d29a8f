"""Guesses which experts a coming layer will want. A guess decides what is read, never what runs."""

from typing import NamedTuple, Protocol

import numpy as np


class Step(NamedTuple):
    """The T tokens of one pass through the model."""

    tokens: np.ndarray
    rows: np.ndarray  # Each token's sequence's row in the batch, or -1 for padding.
    positions: np.ndarray
    top_k: np.ndarray  # 0 for padding.


class Predictor(Protocol):
    def begin(self, step: Step) -> None:
        """A step begins."""

    def scores(self, layer: int, ahead: np.ndarray | None) -> np.ndarray | None:
        """[T, E], higher for the experts that MoE layer number `layer` is likelier to choose, or
        None for no guess. `ahead` is its router's logits for the layer before's hidden state."""

    def end(self, experts: list[np.ndarray]) -> None:
        """The step ends, and each layer used these experts [T, K]."""


class Lookahead:
    """Takes the router's word: a hidden state changes little from one layer to the next."""

    def begin(self, step: Step) -> None:
        pass

    def scores(self, layer: int, ahead: np.ndarray | None) -> np.ndarray | None:
        return ahead

    def end(self, experts: list[np.ndarray]) -> None:
        pass


def best_first(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The distinct experts among each token's `counts` [T] best, all first choices first."""
    ranked = np.argsort(-scores, 1)
    if len(scores) == 1:
        return ranked[0, : counts[0]]
    ranked = ranked.T[np.arange(scores.shape[1])[:, None] < counts]
    return ranked[np.sort(np.unique(ranked, return_index=True)[1])]
