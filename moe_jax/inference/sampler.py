"""Chooses the next token on the host, each sequence from its own random stream.

The steps come in transformers' order: biases and penalties, temperature, top-k, top-p and min-p.
"""

import collections
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

import jax
import numpy as np

from moe_jax.config import Sampling
from moe_jax.kernels.backends import uses_cpu_inference_kernels

_BLOCK = 512


class Constraint(Protocol):
    """Says which tokens may come next, as a grammar does."""

    def allowed(self) -> np.ndarray:
        """[V] booleans."""

    def accept(self, token: int) -> None: ...


def inverse_temperature(temperature: float) -> float:
    return float(np.clip(1 / temperature, 1e-30, 1e30))


def min_p_gap(sampling: Sampling) -> float:
    """The least logit that min-p keeps, less the largest one."""
    if not sampling.min_p:
        return -math.inf
    return max(sampling.temperature * math.log(sampling.min_p), -1e30)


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
        self._scale = inverse_temperature(temperature)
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
        least = max(least, distribution.largest + min_p_gap(sampling))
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


class Adjustments(NamedTuple):
    """How a sequence changes its next logits: the arguments of `penalised` for some tokens."""

    ids: np.ndarray  # Distinct tokens.
    bias: np.ndarray
    factor: np.ndarray
    penalty: np.ndarray
    allowed: np.ndarray | None  # [V] booleans, unless all tokens are.


def penalised[Values: (np.ndarray, jax.Array)](
    logits: Values, bias: Values, factor: Values, penalty: Values
) -> Values:
    """`factor` is that of the repetition penalty, which lowers logits of either sign."""
    biased = logits + bias
    return biased.clip(min=0) / factor + biased.clip(max=0) * factor - penalty


class Sampler:
    """One sequence's random stream, and what its penalties and constraint need to remember."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: list[int],
        rng: np.random.Generator,
        constraint: Constraint | None,
    ) -> None:
        self.sampling = sampling
        self.rng = rng
        self._constraint = constraint
        self._generated = 0
        self._has_penalties = bool(
            sampling.repetition_penalty != 1
            or sampling.frequency_penalty
            or sampling.presence_penalty
        )
        self._places: dict[int, int] = {}  # By token, its column in `_changes`.
        self._changes = np.empty((3, 0), np.float32)  # Biases, factors and penalties.
        self._counts = collections.Counter[int]()  # Of generated tokens.
        places = self._places_of(sampling.logit_bias)
        self._changes[0, places] = list(sampling.logit_bias.values())
        if sampling.repetition_penalty != 1:
            places = self._places_of(prompt)
            self._changes[1, places] = sampling.repetition_penalty

    def _places_of(self, tokens: Iterable[int]) -> list[int]:
        """A token that has no place yet gets one that changes nothing."""
        known = len(self._places)
        places = [self._places.setdefault(token, len(self._places)) for token in tokens]
        neutral = np.tile(np.array([[0], [1], [0]], np.float32), len(self._places) - known)
        self._changes = np.hstack([self._changes, neutral])
        return places

    def adjustments(self, stop_tokens: Collection[int], vocab_size: int) -> Adjustments:
        allowed = self._constraint.allowed() if self._constraint else None
        if self._generated < self.sampling.min_tokens:
            going_on = np.ones(vocab_size, bool) if allowed is None else allowed.astype(bool)
            going_on[list(stop_tokens)] = False
            if going_on.any():  # A grammar that has ended allows nothing else.
                allowed = going_on
        bias, factor, penalty = self._changes
        return Adjustments(np.fromiter(self._places, np.int32), bias, factor, penalty, allowed)

    def accept(self, token: int) -> None:
        sampling = self.sampling
        if self._constraint:
            self._constraint.accept(token)
        self._generated += 1
        if self._has_penalties:
            self._counts[token] += 1
            penalty = sampling.frequency_penalty * self._counts[token] + sampling.presence_penalty
            (place,) = self._places_of([token])
            self._changes[1:, place] = sampling.repetition_penalty, penalty


Rows = dict[int, tuple[Sampler, Adjustments]]


def _adjusted(logits: np.ndarray, adjustments: Adjustments) -> np.ndarray:
    ids, bias, factor, penalty, allowed = adjustments
    if len(ids):
        logits = logits.copy()
        logits[ids] = penalised(logits[ids], bias, factor, penalty)
    return logits if allowed is None else np.where(allowed, logits, -np.inf)


def draw_on_host(logits: np.ndarray, rows: Rows, backend: str = "auto") -> dict[int, int]:
    """A token for each of those rows of logits [N, V], or -1 where they are not finite."""
    tokens = dict.fromkeys(rows, -1)
    for row, (sampler, adjustments) in rows.items():
        if np.isfinite(logits[row].max()):
            adjusted = _adjusted(logits[row], adjustments)
            tokens[row] = sample(adjusted, sampler.sampling, sampler.rng, backend)
    return tokens
