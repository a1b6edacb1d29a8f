"""The server's Prometheus metrics. No label holds anything that a client sent."""

import dataclasses
import typing
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge

from moe_jax import routing
from moe_jax.analysis.measures import count_load
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.inference.engine import Engine, Parts
from moe_jax.inference.expert_cache import Counts
from moe_jax.inference.history import History
from moe_jax.inference.sequence import Sequence
from moe_jax.serving.health import CAUSES
from moe_jax.serving.operations import Operations
from moe_jax.serving.qos import SIGNALS
from moe_jax.serving.rollout import Status

_WINDOW = 2000  # Tokens, and uses of experts, over which the gauges forget.
_SECONDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.35, 0.5, 1, 2, 5, 10, 30, 120)
_OUTCOMES = ("stop", "length", "error", "cancelled")


@jax.jit
def _measures(load: jax.Array) -> tuple[jax.Array, jax.Array]:
    return routing.entropy(load), routing.imbalance(load)


def _family(kind: Any, name: str, text: str, label: str, values: Iterable[tuple[Any, Any]]) -> Any:
    family = kind(name, text, labels=[label])
    for key, value in values:
        family.add_metric([str(key)], float(value))
    return family


class Metrics:
    def __init__(self, model: ModelConfig, moe: MoEConfig, tenants: list[str]) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        self._layers, self._moe, self._tenants = model.moe_layers, moe, tenants
        self._engine: Engine | None = None
        self._operations: Operations | None = None
        # An even load to start from, so that the first few tokens raise no alarm.
        self._load = np.full((len(self._layers), moe.num_experts), 8.0)
        self._hit_rate, self._seen = 1.0, Counts()

        def histogram(name: str, text: str) -> Any:
            return prometheus.Histogram(name, text, ["tenant"], buckets=_SECONDS, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Any:
            return prometheus.Counter(name, text, ["tenant", *labels], registry=registry)

        first = histogram("time_to_first_token_seconds", "From a request's arrival")
        later = histogram("token_latency_seconds", "From one token of a sequence to its next")
        tokens = counter("tokens", "Through the model")
        self._latencies = [(later.labels(name), first.labels(name)) for name in tenants]
        self._tokens = [tokens.labels(name) for name in tenants]
        self._sequences = counter("sequences", "By how they ended", "outcome")
        self.refused = counter("requests_refused", "With status 429", "cause")
        for name in tenants:
            for outcome in _OUTCOMES:
                self._sequences.labels(name, outcome)
            for cause in ("queue_full", "rate_limit_exceeded"):
                self.refused.labels(name, cause)
        registry.register(self)  # type: ignore[arg-type]
        prometheus.ProcessCollector(registry=registry)

    def watch(self, engine: Engine, operations: Operations | None) -> None:
        """Once the engine is warm. Steps before that do not count."""
        self._engine, self._operations = engine, operations
        self._seen = dataclasses.replace(self._counts)
        _measures(self._load)  # Compiles it.

    @property
    def _counts(self) -> Counts:
        return self._engine.experts.counts if self._engine and self._engine.experts else Counts()

    def count_token(self, sequence: Sequence, seconds: float, is_first: bool) -> None:
        self._latencies[sequence.tenant][is_first].observe(seconds)

    def count_sequence(self, sequence: Sequence) -> None:
        self._sequences.labels(self._tenants[sequence.tenant], sequence.finish_reason).inc()

    def observe(self, parts: Parts, experts: np.ndarray) -> None:
        """Takes a step's sequences and their experts [L, T, K]."""
        if not self._engine:
            return
        for sequence, part in parts.items():
            self._tokens[sequence.tenant].inc(part.stop - part.start)
        if len(experts):
            load = count_load(experts.swapaxes(0, 1), self._moe.num_experts)
            self._load = self._load * np.exp(-experts.shape[1] / _WINDOW) + load
        now, before = dataclasses.replace(self._counts), self._seen
        if now.uses > before.uses:
            uses, self._seen = now.uses - before.uses, now
            weight = -np.expm1(-uses / _WINDOW)
            self._hit_rate += ((now.hits - before.hits) / uses - self._hit_rate) * weight

    def _of_routing(self) -> Iterator[Any]:
        broken = self._operations.broken.sum(1) if self._operations else np.zeros(len(self._layers))
        entropy, imbalance = map(np.asarray, _measures(self._load))
        for name, text, values in (
            ("expert_utilization_entropy", "Of recent load, in bits", entropy),
            ("router_load_imbalance", "(max - mean) / mean of recent load", imbalance),
            ("expert_breaker_open", "How many experts are out", broken),
        ):
            yield _family(Gauge, name, text, "layer", zip(self._layers, values, strict=True))
        threshold = routing.collapse_threshold(self._moe.num_experts, self._moe.top_k)
        yield Gauge("expert_collapse_entropy", "Under which a layer has collapsed", threshold)

    def _of_the_cache(self) -> Iterator[Any]:
        counts = self._counts
        predictor = self._engine and self._engine.experts and self._engine.experts.predictor
        yield Gauge("router_expert_hit_rate", "Recent share of experts in memory", self._hit_rate)
        if isinstance(predictor, History):
            yield Gauge("prefetch_jaccard_distance", "Of the LSTM's guesses", predictor.distance)
        yield Counter("disk_stall_seconds", "That layers waited for experts", counts.stall_seconds)
        yield Counter("disk_wait_seconds", "That reads waited for a thread", counts.wait_seconds)
        yield Counter("disk_busy_seconds", "That reads took, over threads", counts.busy_seconds)
        yield Counter("disk_read_bytes", "Of experts", counts.bytes_read)
        yield Counter("disk_failed_reads", "Of experts", counts.failed_reads)

    def _of_the_batch(self) -> Iterator[Any]:
        running = waiting = use = preemptions = 0.0
        if self._engine:
            scheduler = self._engine.scheduler
            running = len(scheduler.running)
            waiting = len(scheduler.waiting)
            preemptions = scheduler.preemptions
            use = self._engine.blocks.use_ratio
        yield Counter("preemptions", "Times that a running sequence had to give way", preemptions)
        yield Gauge("sequences_running", "In the batch", running)
        yield Gauge("sequences_waiting", "For room in the batch or the KV cache", waiting)
        yield Gauge("kv_cache_use_ratio", "Pages in use", use)

    def _of_the_policies(self) -> Iterator[Any]:
        health, qos, rollout = (
            getattr(self._operations, n, None) for n in ("health", "qos", "rollout")
        )
        trips = ((cause, health.trips[cause] if health else 0) for cause in CAUSES)
        yield _family(Counter, "expert_breaker_trips", "Breakers opened", "cause", trips)
        yield Gauge(
            "experts_all_zero", "Whose weights give only zeros", len(health.zero) if health else 0
        )
        yield Counter("expert_reloads", "Tries to mend an expert", health.reloads if health else 0)
        yield Gauge(
            "effective_k", "The most that a new request gets", qos.k if qos else self._moe.top_k
        )
        yield Counter("effective_k_changes", "Steps up or down", qos.changes if qos else 0)
        yield Gauge("stand_ins_active", "For cold experts", bool(qos and qos.uses_stand_ins))
        readings = ((name, qos.readings.get(name, 0) if qos else 0) for name in SIGNALS)
        yield _family(Gauge, "qos_signal", "As last read", "signal", readings)
        status = rollout.state.status if rollout else "none"
        statuses = ((name, name == status) for name in typing.get_args(Status))
        yield _family(Gauge, "rollout_status", "1 for the latest rollout's", "status", statuses)
        yield Gauge(
            "rollout_share", "Of requests, with the new expert", rollout.share if rollout else 0
        )
        yield Gauge(
            "rollout_kl", "This stage's mean", rollout.state.evidence.mean_kl if rollout else 0
        )

    def collect(self) -> Iterator[Any]:
        for part in (
            self._of_routing,
            self._of_the_cache,
            self._of_the_batch,
            self._of_the_policies,
        ):
            yield from part()
