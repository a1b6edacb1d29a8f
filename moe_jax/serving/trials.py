"""Compares an expert's new version with its old one, by running real steps both ways."""

import time

import numpy as np
import pydantic

from moe_jax.inference.blocks import Batch, Routed
from moe_jax.inference.runner import Runner
from moe_jax.serving.settings import RolloutSettings

_KEPT_PAIRS, _FEWEST_PAIRS, _RESAMPLES = 1000, 40, 200


class Evidence(pydantic.BaseModel):
    """What one stage has shown so far."""

    tokens: int = 0  # That used the expert.
    kl: float = 0  # Summed over them.
    is_finite: bool = True
    seconds: list[tuple[float, float]] = []  # Of steps, with the old version and with the new.

    def add(self, runner: Runner, batch: Batch, layer: int, alpha: float) -> None:
        """Runs a batch without and with the candidate that MoE layer number `layer` has."""
        assert batch.steering
        results, seconds = {}, {}
        # The second run finds warmer caches, so the two take turns to go first.
        for share in (0, alpha) if np.random.default_rng().random() < 0.5 else (alpha, 0):
            steering = batch.steering._replace(alphas=np.full(len(batch.tokens), share, np.float32))
            start = time.perf_counter()
            results[share] = runner.run(batch._replace(steering=steering))
            results[share][0].block_until_ready()
            seconds[share] = time.perf_counter() - start
        (old, _), (new, routed) = results[0], results[alpha]
        kl = np.asarray(runner.divergence(old, new))
        self.watch(routed[layer])
        used = (np.asarray(routed[layer].candidate_gates)[:, 0] > 0) & np.isfinite(kl)
        self.tokens, self.kl = self.tokens + int(used.sum()), self.kl + float(kl[used].sum())
        self.seconds = [*self.seconds[1 - _KEPT_PAIRS :], (seconds[0], seconds[alpha])]

    def watch(self, layer: Routed) -> None:
        used = np.asarray(layer.candidate_gates) > 0  # Not where its input was NaN.
        self.is_finite &= bool(np.isfinite(np.asarray(layer.candidate_norms)[used]).all())

    @property
    def mean_kl(self) -> float:
        return max(0, self.kl) / max(1, self.tokens)  # Rounding can take it below 0.

    def latency_rise(self) -> float:
        """The least by which P95 has risen, at 99.5% confidence, so that noise fails no stage."""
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
