"""Compares an expert's new version with its old one, by running real steps both ways."""

import time
from typing import NamedTuple

import jax
import numpy as np
import pydantic

from moe_jax.inference.runner import Batch, Runner
from moe_jax.operations.settings import RolloutSettings
from moe_jax.routing import Routing

_KEPT_PAIRS = 1000
_FEWEST_PAIRS = 40
_RESAMPLES = 200


class _Pass(NamedTuple):
    output: jax.Array
    records: list[Routing]
    seconds: float


def _timed_pass(runner: Runner, batch: Batch, with_candidate: bool) -> _Pass:
    assert batch.steering
    steering = batch.steering._replace(in_rollout=np.full(len(batch.tokens), with_candidate))
    start = time.perf_counter()
    output, records = runner.run(batch._replace(steering=steering))
    output.block_until_ready()
    return _Pass(output, records, time.perf_counter() - start)


def _used_candidate(routing: Routing) -> np.ndarray:
    """[T] whether each token did. Its gate is NaN, and so does not count, where its input was."""
    assert routing.computed
    gates = np.asarray(routing.computed.gates)[:, -1]
    return np.isfinite(gates) & (gates != 0)


class Evidence(pydantic.BaseModel):
    """What one stage has shown so far."""

    tokens: int = 0  # That used the expert.
    kl: float = 0  # Summed over them.
    is_finite: bool = True
    seconds: list[tuple[float, float]] = []  # Of steps, with the old version and with the new.

    def add(self, runner: Runner, batch: Batch, layer: int) -> None:
        """Runs a batch without and with the candidate that MoE layer number `layer` has."""
        # The second run finds warmer caches, so the two take turns to go first.
        order = np.random.default_rng().permutation([False, True]).tolist()
        passes = {choice: _timed_pass(runner, batch, choice) for choice in order}
        old = passes[False]
        new = passes[True]
        kl = np.asarray(runner.divergence(old.output, new.output))
        self.watch(new.records[layer])
        used = _used_candidate(new.records[layer]) & np.isfinite(kl)
        self.tokens += int(used.sum())
        self.kl += float(kl[used].sum())
        self.seconds = [*self.seconds[1 - _KEPT_PAIRS :], (old.seconds, new.seconds)]

    def watch(self, routing: Routing) -> None:
        assert routing.computed
        norms = np.asarray(routing.computed.norms)[:, -1]
        self.is_finite &= bool(np.isfinite(norms[_used_candidate(routing)]).all())

    @property
    def mean_kl(self) -> float:
        return max(0, self.kl) / max(1, self.tokens)  # Rounding can take it below 0.

    def latency_rise(self) -> float:
        """The least by which P95 has risen, at 99.5% confidence, so that chance fails no stage."""
        if len(self.seconds) < _FEWEST_PAIRS:
            return 0
        picks = np.random.default_rng(0).choice(self.seconds, (_RESAMPLES, len(self.seconds)))
        old, new = np.percentile(picks, 95, axis=1).T
        return float(np.min(new / old) - 1)

    def objection(self, limits: RolloutSettings, is_final: bool) -> str | None:
        if not self.is_finite:
            return "its output is not finite"
        if self.kl / max(self.tokens, limits.min_tokens) >= limits.max_kl:
            return f"its mean KL divergence is {self.mean_kl:.3g} over {self.tokens} tokens"
        if is_final and (rise := self.latency_rise()) >= limits.max_latency_rise:
            return f"P95 latency has risen by at least {rise:.0%}"
        return None
