"""Who a key belongs to, how often they may ask, and which experts they get."""

import hashlib
import logging
from collections.abc import Callable

import numpy as np

from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import require
from moe_jax.operations.embeddings import read_embeddings
from moe_jax.operations.settings import DEFAULT_TENANT, Settings

log = logging.getLogger(__name__)


def _digest(key: str) -> bytes:
    """Looking this up takes a time that says nothing about the keys."""
    return hashlib.sha256(key.encode()).digest()


class Tenants:
    """The server's tenants, with their keys, their limits and their experts.

    Tenant 0 is the operator's own, of `--api_keys`, and has no limits.

    Attributes:
        allowed: [L, N, E]
        forced: [L, N] each one's reserved expert, or -1.
        embeddings: [N, D], or None.
    """

    def __init__(
        self,
        settings: Settings,
        keys: list[str],
        model: ModelConfig,
        moe: MoEConfig,
        clock: Callable[[], float],
    ) -> None:
        self.names = [DEFAULT_TENANT, *settings.tenants]
        self._clock = clock
        self._owners = dict.fromkeys(map(_digest, keys), 0)
        self._layers = model.moe_layers
        self._count = moe.num_experts
        self.allowed = np.ones((len(self._layers), len(self.names), moe.num_experts), bool)
        self.forced = np.full(self.allowed.shape[:2], -1, np.int32)
        self._rates = {i: t.requests_per_minute for i, t in enumerate(settings.tenants.values(), 1)}
        self._buckets = {index: (max(1, rate), clock()) for index, rate in self._rates.items()}
        for index, (name, tenant) in enumerate(settings.tenants.items(), 1):
            for key in tenant.keys:
                owner = self._owners.setdefault(_digest(key), index)
                require(owner == index, f"the tenants {self.names[owner]} and {name} share a key")
            for layer, experts in self._by_layer(tenant.barred, f"tenants.{name}.barred"):
                self.allowed[layer, index, list(experts)] = False
            for layer, expert in self._by_layer(tenant.reserved, f"tenants.{name}.reserved"):
                require(self.allowed[layer, index, expert], f"{name} is barred from its own expert")
                self.forced[layer, index] = expert
            require(
                (self.allowed[:, index].sum(1) >= moe.top_k).all(),
                f"tenants.{name}.barred leaves fewer than k = {moe.top_k} experts in a layer",
            )
        token = settings.admin.token
        require(not token or self.find(token) is None, "admin.token must not be an API key too")
        self.embeddings = None
        if file := settings.tenant_embeddings:
            learned = read_embeddings(file, model.d_model)
            zero = np.zeros(model.d_model, "f")
            unknown = ", ".join(sorted(learned.keys() - {*self.names}))
            require(
                learned.keys() & {*self.names},
                f"{file} has embeddings for {unknown}, and no such tenant is set",
            )
            if unknown:
                log.warning("%s has embeddings that no tenant uses: %s", file, unknown)
            self.embeddings = np.stack([learned.get(name, zero) for name in self.names])

    def _by_layer[Choice: (int, tuple[int, ...])](
        self, choice: Choice | dict[int, Choice], field: str
    ) -> list[tuple[int, Choice]]:
        chosen = choice if isinstance(choice, dict) else dict.fromkeys(self._layers, choice)
        for layer, experts in chosen.items():
            require(layer in self._layers, f"{field} names layer {layer}, which has no experts")
            highest = max(experts, default=0) if isinstance(experts, tuple) else experts
            require(highest < self._count, f"{field} must name experts from 0 to {self._count - 1}")
        return [(self._layers.index(layer), experts) for layer, experts in chosen.items()]

    @property
    def has_keys(self) -> bool:
        return bool(self._owners)

    @property
    def reserved(self) -> np.ndarray:
        """[L, E] whether any tenant has reserved an expert."""
        return (self.forced[..., None] == np.arange(self._count)).any(1)

    def find(self, key: str) -> int | None:
        return self._owners.get(_digest(key))

    def wait_for_turn(self, tenant: int) -> float:
        """0 if a request may go ahead, and it is then counted. Otherwise the seconds until one may.

        A tenant can save up a minute's worth.
        """
        if tenant not in self._rates:
            return 0
        rate = self._rates[tenant]
        saved, then = self._buckets[tenant]
        now = self._clock()
        saved = min(max(1, rate), saved + (now - then) * rate / 60)
        self._buckets[tenant] = (saved - 1 if saved >= 1 else saved, now)
        return max(0, (1 - saved) * 60 / rate)
