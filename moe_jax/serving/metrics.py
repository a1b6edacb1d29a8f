"""The server's Prometheus metrics. No label holds anything that a client sent."""

import dataclasses
import math
import typing
from collections.abc import Iterable, Iterator

import jax
import numpy as np
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from moe_jax import routing
from moe_jax.analysis.measures import count_load
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.inference.engine import Engine, Parts
from moe_jax.inference.sequence import Sequence
from moe_jax.offload.cache import Counts
from moe_jax.offload.history import History
from moe_jax.operations.health import CAUSES
from moe_jax.operations.policies import Policies
from moe_jax.operations.qos import SIGNALS
from moe_jax.operations.rollout import Status

_WINDOW = 2000  # Tokens, and uses of experts, over which the gauges forget.
_SECONDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.35, 0.5, 1, 2, 5, 10, 30, 120)
_OUTCOMES = ("stop", "length", "error", "cancelled")


@jax.jit
def _measures(load: np.ndarray, tokens: float) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each layer's entropy and imbalance, and the entropy under which a layer has collapsed."""
    threshold = routing.collapse_threshold(load.shape[1], load.sum(1).mean() / tokens)
    return routing.entropy(load), routing.imbalance(load), threshold


def _family(
    kind: type[Counter | Gauge],
    name: str,
    text: str,
    label: str,
    values: Iterable[tuple[object, float]],
) -> Metric:
    family = kind(name, text, labels=[label])
    for key, value in values:
        family.add_metric([str(key)], float(value))
    return family


class Metrics:
    def __init__(self, model: ModelConfig, moe: MoEConfig, tenants: list[str]) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        self._layers = model.moe_layers
        self._moe = moe
        self._tenants = tenants
        self._engine: Engine | None = None
        self._policies: Policies | None = None
        # An even load to start from, so that the first few tokens raise no alarm.
        self._load = np.full((len(self._layers), moe.num_experts), 8.0)
        self._load_tokens = 8.0 * moe.num_experts / moe.top_k  # That this load is of.
        self._hit_rate = 1.0
        self._seen = Counts()

        def histogram(name: str, text: str) -> prometheus.Histogram:
            return prometheus.Histogram(name, text, ["tenant"], buckets=_SECONDS, registry=registry)

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, text, ["tenant", *labels], registry=registry)

        first = histogram("time_to_first_token_seconds", "Time from arrival to the first token")
        later = histogram("token_latency_seconds", "Time from one token of a sequence to its next")
        tokens = counter("tokens", "Tokens that were prefilled or decoded")
        cached = counter("cached_tokens", "Prompt tokens that came from the prefix cache")
        self._first_latencies = [first.labels(name) for name in tenants]
        self._later_latencies = [later.labels(name) for name in tenants]
        self._cached_tokens = [cached.labels(name) for name in tenants]
        self._tokens = [tokens.labels(name) for name in tenants]
        self._sequences = counter("sequences", "Sequences that have ended, by outcome", "outcome")
        self.refused = counter("requests_refused", "Requests that got status 429", "cause")
        for name in tenants:
            for outcome in _OUTCOMES:
                self._sequences.labels(name, outcome)
            for cause in ("queue_full", "rate_limit_exceeded"):
                self.refused.labels(name, cause)
        registry.register(self)  # type: ignore[arg-type]
        prometheus.ProcessCollector(registry=registry)

    def watch(self, engine: Engine, policies: Policies | None) -> None:
        """Once the engine is warm. Steps before that do not count."""
        self._engine = engine
        self._policies = policies
        self._seen = dataclasses.replace(self._counts)
        _measures(self._load, self._load_tokens)  # Compiles it.

    @property
    def _counts(self) -> Counts:
        return self._engine.experts.counts if self._engine and self._engine.experts else Counts()

    def count_token(self, sequence: Sequence, seconds: float, is_first: bool) -> None:
        latencies = self._first_latencies if is_first else self._later_latencies
        latencies[sequence.tenant].observe(seconds)
        if is_first:
            self._cached_tokens[sequence.tenant].inc(sequence.reused)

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
            kept = math.exp(-experts.shape[1] / _WINDOW)
            self._load = self._load * kept + load
            self._load_tokens = self._load_tokens * kept + experts.shape[1]
        now = dataclasses.replace(self._counts)
        before = self._seen
        if now.uses > before.uses:
            uses = now.uses - before.uses
            self._seen = now
            weight = -np.expm1(-uses / _WINDOW)
            self._hit_rate += ((now.hits - before.hits) / uses - self._hit_rate) * weight

    def _of_routing(self) -> Iterator[Metric]:
        broken = self._policies.broken.sum(1) if self._policies else np.zeros(len(self._layers))
        entropy, imbalance, threshold = map(np.asarray, _measures(self._load, self._load_tokens))
        for name, text, values in (
            ("expert_utilization_entropy", "Entropy of the recent load, in bits", entropy),
            ("router_load_imbalance", "(max - mean) / mean of the recent load", imbalance),
            ("expert_breaker_open", "Experts whose breaker is open", broken),
        ):
            yield _family(Gauge, name, text, "layer", zip(self._layers, values, strict=True))
        text = "The entropy under which a layer has collapsed"
        yield Gauge("expert_collapse_entropy", text, float(np.nan_to_num(threshold)))

    def _of_the_cache(self) -> Iterator[Metric]:
        counts = self._counts
        cache = self._engine.experts if self._engine else None
        predictor = cache.predictor if cache else None
        yield Gauge("router_expert_hit_rate", "Recent share of experts in memory", self._hit_rate)
        if isinstance(predictor, History):
            text = "Distance between the experts that history predicted and those chosen"
            yield Gauge("prefetch_jaccard_distance", text, predictor.distance)
        yield Counter(
            "disk_stall_seconds", "Time that layers waited for experts", counts.stall_seconds
        )
        yield Counter("disk_wait_seconds", "Time that reads spent queued", counts.wait_seconds)
        yield Counter("disk_busy_seconds", "Time spent reading, over threads", counts.busy_seconds)
        yield Counter("disk_read_bytes", "Bytes of experts that were read", counts.bytes_read)
        yield Counter("disk_failed_reads", "Reads of an expert that failed", counts.failed_reads)

    def _of_the_batch(self) -> Iterator[Metric]:
        running = waiting = use = preemptions = 0.0
        if self._engine:
            scheduler = self._engine.scheduler
            running = len(scheduler.running)
            waiting = len(scheduler.waiting)
            preemptions = scheduler.preemptions
            use = self._engine.blocks.use_ratio
        yield Counter("preemptions", "Times that a running sequence was preempted", preemptions)
        yield Gauge("sequences_running", "Sequences in the batch", running)
        yield Gauge("sequences_waiting", "Sequences that wait for the batch or KV cache", waiting)
        yield Gauge("kv_cache_use_ratio", "Share of the KV cache's pages in use", use)

    def _of_health(self) -> Iterator[Metric]:
        health = self._policies.health if self._policies else None
        trips = ((cause, health.trips[cause] if health else 0) for cause in CAUSES)
        zero = len(health.zero) if health else 0
        reloads = health.reloads if health else 0
        yield _family(Counter, "expert_breaker_trips", "Breakers that opened", "cause", trips)
        yield Gauge("experts_all_zero", "Experts that the checkpoint stores as zeros", zero)
        yield Counter("expert_reloads", "Attempts to reload a damaged expert", reloads)

    def _of_qos(self) -> Iterator[Metric]:
        qos = self._policies.qos if self._policies else None
        k = qos.k if qos else self._moe.top_k
        readings = ((name, qos.readings.get(name, 0) if qos else 0) for name in SIGNALS)
        uses_stand_ins = bool(qos and qos.uses_stand_ins)
        yield Gauge("effective_k", "The most experts a token of a new request gets", k)
        yield Counter("effective_k_changes", "Times that QoS changed k", qos.changes if qos else 0)
        yield Gauge("stand_ins_active", "1 while cold experts have stand-ins", uses_stand_ins)
        yield _family(Gauge, "qos_signal", "The last reading of each signal", "signal", readings)

    def _of_the_rollout(self) -> Iterator[Metric]:
        rollout = self._policies.rollout if self._policies else None
        status = rollout.state.status if rollout else "none"
        statuses = ((name, name == status) for name in typing.get_args(Status))
        share = rollout.share if rollout else 0
        kl = rollout.state.evidence.mean_kl if rollout else 0
        yield _family(
            Gauge, "rollout_status", "1 for the latest rollout's status", "status", statuses
        )
        yield Gauge("rollout_share", "Share of requests that get the new expert", share)
        yield Gauge("rollout_kl", "Mean KL divergence in the current stage", kl)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_routing()
        yield from self._of_the_cache()
        yield from self._of_the_batch()
        yield from self._of_health()
        yield from self._of_qos()
        yield from self._of_the_rollout()
