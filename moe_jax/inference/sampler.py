"""Chooses the next token on the host, each sequence from its own random stream.

The steps come in transformers' order: biases and penalties, temperature, top-k, top-p and min-p.
"""

import collections
from collections.abc import Collection
from typing import Protocol

import numpy as np

from moe_jax.config import Sampling

_BLOCK = 512
_LOWEST_EXPONENT = -80.0  # Below it, float32 soon has denormal numbers, which are slow.


class Constraint(Protocol):
    """Says which tokens may come next, as a grammar does."""

    def allowed(self) -> np.ndarray:
        """[V] booleans."""

    def accept(self, token: int) -> None: ...


def _weights(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Probabilities, scaled so that the largest is 1."""
    weights = logits - logits.max()
    with np.errstate(over="ignore"):
        weights *= np.float32(min(1 / temperature, 1e30))
    if weights.min() > _LOWEST_EXPONENT:
        return np.exp(weights, out=weights)
    return np.exp(np.maximum(weights, _LOWEST_EXPONENT)) * (weights > _LOWEST_EXPONENT)


def _pick(weights: np.ndarray, rng: np.random.Generator) -> int:
    totals = weights.cumsum(dtype=np.float64)
    return int(totals.searchsorted(rng.random() * totals[-1], side="right"))


def _draw(weights: np.ndarray, rng: np.random.Generator) -> int:
    """First a block and then a token in it, since a running sum over all tokens would be slow."""
    start = _BLOCK * _pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), rng)
    return start + _pick(weights[start : start + _BLOCK], rng)


def sample(logits: np.ndarray, sampling: Sampling, rng: np.random.Generator) -> int:
    """Draws from softmax(logits / temperature), within top-k, top-p and min-p.

    Tokens as likely as the last one kept are kept too.
    """
    if sampling.temperature == 0:
        return int(logits.argmax())
    candidates = None
    if 0 < sampling.top_k < len(logits):
        least = np.partition(logits, -sampling.top_k)[-sampling.top_k]
        candidates = np.flatnonzero(logits >= least)
        logits = logits[candidates]
    weights = _weights(logits, sampling.temperature)
    wanted_mass = sampling.top_p * weights.sum() if sampling.top_p < 1 else np.inf
    if sampling.min_p:
        weights *= weights >= sampling.min_p
    place = _draw(weights, rng)
    # Top-p by rejection, which needs no sorting. A token is outside if the likelier ones already
    # hold the wanted mass, and then so is every token that is no likelier than it.
    while sampling.top_p < 1 and weights[place] < 1:
        weights *= weights > weights[place]
        if weights.sum() < wanted_mass:
            break
        place = _draw(weights, rng)
    return place if candidates is None else int(candidates[place])


class Sampler:
    """Draws one sequence's tokens, and remembers what its penalties and constraint need."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: list[int],
        rng: np.random.Generator,
        constraint: Constraint | None,
    ) -> None:
        self._sampling = sampling
        self._rng = rng
        self._constraint = constraint
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts = collections.Counter[int]()  # Of generated tokens.

    def _penalised(self, logits: np.ndarray) -> np.ndarray:
        sampling = self._sampling
        has_counts = bool(sampling.frequency_penalty or sampling.presence_penalty)
        if not (sampling.logit_bias or sampling.repetition_penalty != 1 or has_counts):
            return logits
        logits = logits.copy()
        logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if sampling.repetition_penalty != 1:
            seen = np.fromiter(self._seen, int)
            factor = sampling.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
        if has_counts:
            counts = np.fromiter(self._counts.values(), int)
            penalties = sampling.frequency_penalty * counts + sampling.presence_penalty
            logits[np.fromiter(self._counts, int)] -= penalties
        return logits

    def next_token(self, logits: np.ndarray, stop_tokens: Collection[int]) -> int:
        logits = self._penalised(logits)
        if self._constraint:
            logits = np.where(self._constraint.allowed(), logits, -np.inf)
        if self._counts.total() < self._sampling.min_tokens:
            going_on = logits.copy()
            going_on[list(stop_tokens)] = -np.inf
            if going_on.max() > -np.inf:  # A grammar that has ended allows nothing else.
                logits = going_on
        token = sample(logits, self._sampling, self._rng)
        if self._constraint:
            self._constraint.accept(token)
        self._seen.add(token)
        self._counts[token] += 1
        return token
