"""The server's Prometheus metrics. No label holds anything that a client sent."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from moe_jax import routing
from moe_jax.analysis.measures import count_load
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.inference.engine import Engine, Sequence
from moe_jax.inference.expert_cache import Counts
from moe_jax.inference.runner import Routed

_WINDOW = 2000  # Tokens, and uses of experts, over which the gauges forget.
_SECONDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.35, 0.5, 1, 2, 5, 10, 30, 120)
OUTCOMES = ("stop", "length", "error", "cancelled")


@jax.jit
def _measures(load: jax.Array) -> tuple[jax.Array, jax.Array]:
    return routing.entropy(load), routing.imbalance(load)


class Metrics:
    def __init__(self, model: ModelConfig, moe: MoEConfig) -> None:
        self.registry, self._layers, self._moe = (
            prometheus.CollectorRegistry(),
            model.moe_layers,
            moe,
        )
        self.engine: Engine | None = None
        self.forget()

        def histogram(name: str, text: str) -> Any:
            return prometheus.Histogram(name, text, buckets=_SECONDS, registry=self.registry)

        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival")
        self.token = histogram("token_latency_seconds", "From one token of a sequence to its next")
        self.sequences = prometheus.Counter(
            "sequences", "By how they ended", ["outcome"], registry=self.registry
        )
        for outcome in OUTCOMES:
            self.sequences.labels(outcome)
        self.tokens = prometheus.Counter("tokens", "Through the model", registry=self.registry)
        self.registry.register(self)  # type: ignore[arg-type]
        prometheus.ProcessCollector(registry=self.registry)

    def forget(self) -> None:
        """Starts from an even load, so that the first few tokens raise no alarm."""
        self._load = np.full((len(self._layers), self._moe.num_experts), 8.0)
        self._hit_rate, self._seen = 1.0, dataclasses.replace(self._counts)

    @property
    def _counts(self) -> Counts:
        return self.engine.experts.counts if self.engine and self.engine.experts else Counts()

    def observe(self, parts: dict[Sequence, slice], layers: list[Routed]) -> None:
        count = max(part.stop for part in parts.values())
        self.tokens.inc(count)
        if layers:
            experts = np.stack([np.asarray(layer.experts)[:count] for layer in layers], 1)
            self._load = self._load * np.exp(-count / _WINDOW) + count_load(
                experts, self._moe.num_experts
            )
        now, before = dataclasses.replace(self._counts), self._seen
        if now.uses > before.uses:
            uses, self._seen = now.uses - before.uses, now
            self._hit_rate += ((now.hits - before.hits) / uses - self._hit_rate) * -np.expm1(
                -uses / _WINDOW
            )

    def collect(self) -> Iterator[Any]:
        names = {
            "expert_utilization_entropy": "Of recent load, in bits",
            "router_load_imbalance": "(max - mean) / mean of recent load",
        }
        for (name, text), values in zip(names.items(), _measures(self._load), strict=True):
            family = GaugeMetricFamily(name, text, labels=["layer"])
            for layer, value in zip(self._layers, values.tolist(), strict=True):
                family.add_metric([str(layer)], value)
            yield family
        engine, counts = self.engine, self._counts
        threshold = routing.collapse_threshold(self._moe.num_experts, self._moe.top_k)
        gauges = {
            "expert_collapse_entropy": ("Under which a layer has collapsed, in bits", threshold),
            "router_expert_hit_rate": (
                "Recent share of needed experts that were in memory",
                self._hit_rate,
            ),
            "sequences_running": ("In the batch", engine.running if engine else 0),
            "sequences_waiting": (
                "For room in the batch or the KV cache",
                engine.waiting if engine else 0,
            ),
            "kv_cache_use_ratio": (
                "Pages in use",
                engine.cached_tokens / engine.cache_tokens if engine else 0,
            ),
        }
        counters = {
            "disk_stall_seconds": (
                "That layers waited for their last expert",
                counts.stall_seconds,
            ),
            "disk_wait_seconds": ("That reads waited for a thread, summed", counts.wait_seconds),
            "disk_busy_seconds": ("That reads took, summed over threads", counts.busy_seconds),
            "disk_read_bytes": ("Of experts", counts.bytes_read),
            "disk_failed_reads": ("Of experts", counts.failed_reads),
        }
        yield from (GaugeMetricFamily(name, *rest) for name, rest in gauges.items())
        yield from (CounterMetricFamily(name, *rest) for name, rest in counters.items())
