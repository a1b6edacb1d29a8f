"""Chooses the next token on the host, each sequence from its own random stream.

The steps come in transformers' order: biases and penalties, temperature, top-k, top-p and min-p.
"""

import collections
import math
from collections.abc import Collection
from typing import Protocol

import numpy as np

from moe_jax.config import Sampling
from moe_jax.kernels.backends import uses_cpu_inference_kernels

_BLOCK = 512


class Constraint(Protocol):
    """Says which tokens may come next, as a grammar does."""

    def allowed(self) -> np.ndarray:
        """[V] booleans."""

    def accept(self, token: int) -> None: ...


def _pick(weights: np.ndarray, rng: np.random.Generator) -> int:
    totals = weights.cumsum(dtype=np.float64)
    return int(totals.searchsorted(rng.random() * totals[-1], side="right"))


class _Distribution:
    """Tokens weighted by exp(logit / temperature), scaled so that the largest weight is 1.

    Every cut keeps the tokens whose logit is `least` or more. A draw takes a block of tokens and
    then a token in it, since a running sum over all tokens would be slow.
    """

    def __init__(self, logits: np.ndarray, temperature: float, backend: str) -> None:
        self._logits = logits
        self._scale = float(np.clip(1 / temperature, 1e-30, 1e30))
        self._uses_kernel = uses_cpu_inference_kernels(backend, np.float32)
        self.largest = logits.max()

    def _weights(self, logits: np.ndarray, least: float) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp((logits - self.largest) * self._scale) * (logits >= least)

    def masses(self, least: float) -> np.ndarray:
        """The total weight of each block."""
        if self._uses_kernel:
            from moe_jax.kernels.cpu.masses import block_masses  # Numba is slow to import.

            return block_masses(self._logits, _BLOCK, least, self.largest, self._scale)
        starts = np.arange(0, len(self._logits), _BLOCK)
        return np.add.reduceat(self._weights(self._logits, least), starts)

    def draw(self, least: float, masses: np.ndarray, rng: np.random.Generator) -> int:
        start = _BLOCK * _pick(masses, rng)
        return start + _pick(self._weights(self._logits[start : start + _BLOCK], least), rng)


def sample(
    logits: np.ndarray, sampling: Sampling, rng: np.random.Generator, backend: str = "auto"
) -> int:
    """Draws from softmax(logits / temperature), within top-k, top-p and min-p.

    Tokens as likely as the last one kept are kept too.
    """
    if sampling.temperature == 0:
        return int(logits.argmax())
    distribution = _Distribution(logits, sampling.temperature, backend)
    least = -math.inf
    if 0 < sampling.top_k < len(logits):
        least = np.partition(logits, -sampling.top_k)[-sampling.top_k]
    masses = distribution.masses(least)
    wanted_mass = sampling.top_p * masses.sum()
    if sampling.min_p:
        gap = max(sampling.temperature * math.log(sampling.min_p), -1e30)
        least = max(least, distribution.largest + gap)
        masses = distribution.masses(least)
    token = distribution.draw(least, masses, rng)
    # Top-p by rejection, which needs no sorting. A token is outside if the likelier ones already
    # hold the wanted mass, and then so is every token that is no likelier than it.
    while sampling.top_p < 1 and logits[token] < distribution.largest:
        least = np.nextafter(logits[token], np.inf)
        masses = distribution.masses(least)
        if masses.sum() < wanted_mass:
            break
        token = distribution.draw(least, masses, rng)
    return token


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

    def next_token(
        self, logits: np.ndarray, stop_tokens: Collection[int], backend: str = "auto"
    ) -> int:
        logits = self._penalised(logits)
        if self._constraint:
            logits = np.where(self._constraint.allowed(), logits, -np.inf)
        if self._counts.total() < self._sampling.min_tokens:
            going_on = logits.copy()
            going_on[list(stop_tokens)] = -np.inf
            if going_on.max() > -np.inf:  # A grammar that has ended allows nothing else.
                logits = going_on
        token = sample(logits, self._sampling, self._rng, backend)
        if self._constraint:
            self._constraint.accept(token)
        self._seen.add(token)
        self._counts[token] += 1
        return token
