"""Joins the policies into the tables that steer the engine. It runs on the engine's thread."""

import dataclasses
import logging
from collections.abc import Callable

import jax
import numpy as np

from moe_jax.inference.engine import Engine
from moe_jax.inference.runner import Batch, Runner
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.steering import Tables, neutral_tables, with_candidate
from moe_jax.offload.store import ExpertStore
from moe_jax.operations.candidates import as_candidate
from moe_jax.operations.health import MAX_NEIGHBOURS, Health
from moe_jax.operations.identity import check_made_for
from moe_jax.operations.qos import QoS
from moe_jax.operations.rollout import STATE_FILE, Rollout
from moe_jax.operations.sensors import Sensors
from moe_jax.operations.settings import Settings
from moe_jax.operations.stand_ins import read_stand_ins
from moe_jax.operations.tenants import Tenants
from moe_jax.operations.trials import Evidence
from moe_jax.routing import Routing

log = logging.getLogger(__name__)


class Policies:
    """Health, QoS and the rollout of one model, and what they mean for each tenant.

    Attributes:
        steers: whether any policy needs the tables.
        can_serve: [N] whether each tenant has k healthy experts in every layer.
    """

    def __init__(
        self,
        store: ExpertStore,
        settings: Settings,
        tenants: Tenants,
        sensors: Sensors,
        clock: Callable[[], float],
    ) -> None:
        model = store.loaded.model
        self.store = store
        self._tenants = tenants
        self._model = model
        self.qos = QoS(settings.qos, model.moe.top_k, sensors, clock)
        plan = settings.qos.stand_ins
        self._plan = read_stand_ins(plan, model) if plan else None
        if settings.tenant_embeddings:
            check_made_for(model, settings.tenant_embeddings, "tenants")
        # What an earlier rollout installed is served even if administration is now off.
        self.rollout = None
        if settings.state and (settings.admin.token or (settings.state / STATE_FILE).exists()):
            self.rollout = Rollout(store, settings.rollout, settings.state, clock)
        self.health = Health(store, settings.health, clock) if settings.health.enabled else None
        if self.rollout:
            self.rollout.health = self.health
        self._width = MAX_NEIGHBOURS if self.health and self.health.neighbours else 1
        zeros = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), store.like(0))
        self._no_candidate = as_candidate(store, zeros)
        self.steers = bool(self.health or self.rollout or plan or settings.tenants)
        self._steered_by: tuple[object, ...] = ()
        self.can_serve = np.ones(len(tenants.names), bool)

    @property
    def broken(self) -> np.ndarray:
        """[L, E] whether each expert's breaker is open."""
        broken = np.zeros(self.store.shape, bool)
        if self.health:
            broken.flat[list(self.health.open)] = True
        return broken

    def _note_who_can_be_served(self, usable: np.ndarray) -> None:
        top_k = self._model.moe.top_k
        lacks = usable.sum(2) < top_k
        for layer, tenant in np.argwhere(lacks & self.can_serve):
            log.error(
                "Layer %d has fewer than %d healthy experts for the tenant %s",
                self.store.layers[layer],
                top_k,
                self._tenants.names[tenant],
            )
        self.can_serve = ~lacks.any(0)

    def _cold(self, usable: np.ndarray) -> np.ndarray:
        """[L, E] the experts that give way to their stand-ins while memory is short."""
        if self._plan is None or not self.qos.uses_stand_ins:
            return np.zeros(self.store.shape, bool)
        cold = (self._plan != np.arange(self.store.shape[1])) & ~self._tenants.reserved
        left = (usable & ~cold[:, None]).sum(2)
        return cold & (left >= self._model.moe.top_k).all(1, keepdims=True)

    def _stand_ins(self, layer: int, expert: int, is_cold: bool) -> list[tuple[int, float]]:
        """Who may take an expert's gate, the best first, each with a weight."""
        if is_cold and self._plan is not None:
            planned = int(self._plan[layer, expert])
            return [(planned, 1.0)] if planned >= 0 else []
        key = layer * self.store.shape[1] + expert
        return self.health.neighbours.get(key, []) if self.health else []

    def _replace(
        self,
        tables: Tables[np.ndarray],
        usable: np.ndarray,
        layer: int,
        expert: int,
        others: list[tuple[int, float]],
    ) -> None:
        """Gives an expert's gate to the best of `others` that each tenant may use, or bars it."""
        for tenant in np.flatnonzero(self._tenants.allowed[layer, :, expert]):
            chosen = [pair for pair in others if usable[layer, tenant, pair[0]]][: self._width]
            tables.allowed[layer, tenant, expert] = bool(chosen)
            total = sum(weight for _, weight in chosen)
            for column, (other, weight) in enumerate(chosen):
                tables.experts[layer, tenant, expert, column] = other
                tables.shares[layer, tenant, expert, column] = weight / total

    def tables(self) -> Tables[np.ndarray]:
        tenants = self._tenants
        broken = self.broken
        usable = tenants.allowed & ~broken[:, None]
        self._note_who_can_be_served(usable)
        cold = self._cold(usable)
        usable &= ~cold[:, None]
        if self.store.loaded.cache:
            self.store.loaded.cache.barred = broken | cold

        tables = neutral_tables(self._model, len(tenants.names), self._width)
        tables.allowed[:] = tenants.allowed
        for layer, expert in np.argwhere(broken | cold).tolist():
            others = self._stand_ins(layer, expert, cold[layer, expert])
            self._replace(tables, usable, layer, expert, others)
        may_force = np.take_along_axis(tables.allowed, tenants.forced[..., None], 2)[..., 0]
        tables = dataclasses.replace(
            tables,
            forced=np.where(may_force, tenants.forced, -1),
            embeddings=tenants.embeddings,
            guard=self.health is not None,  # Or nothing would tell of an output that was left out.
        )
        if not self.rollout:
            return tables
        key, weights = self.rollout.candidate or (0, self._no_candidate)
        return with_candidate(
            tables, weights, *divmod(key, self.store.shape[1]), self.rollout.alpha
        )

    def warm_up(self, engine: Engine) -> None:
        def trial(runner: Runner, batch: Batch) -> None:
            Evidence().add(runner, batch, 0)

        self.store.rebind = engine.runner.rebind
        engine.warm_up(trial if self.rollout else None)
        if self.rollout:
            self.rollout.resume()

    def observe(self, records: list[Routing], tokens: int) -> None:
        """Takes a step's routing. Its first `tokens` are real, and the rest is padding."""
        if self.rollout:
            self.rollout.observe(records)
        if not self.health:
            return
        count = self.store.shape[1]
        layers = [record.computed for record in records if record.computed]
        experts = np.stack([np.asarray(layer.experts)[:tokens] for layer in layers])
        norms = np.stack([np.asarray(layer.norms)[:tokens] for layer in layers])
        used = (experts >= 0) & (experts < count)  # A candidate is judged by its rollout.
        if not np.isfinite(norms).all():  # An expert is not to blame for its input.
            used &= np.isfinite([np.asarray(layer.gates)[:tokens] for layer in layers])
        keys = experts + count * np.arange(len(layers))[:, None, None]
        self.health.observe(keys[used], norms[used])

    def tick(self, engine: Engine, queue_seconds: float) -> None:
        """Between steps, and often while there are none."""
        if self.health:
            self.health.tick()
        if self.rollout:
            self.rollout.tick()
        self.qos.tick(queue_seconds)
        situation = (
            set(self.health.open) if self.health else None,
            self.qos.uses_stand_ins,
            self.rollout.place if self.rollout else None,
            self.store.changes,  # Cached prefixes are then out of date, which `steer` sees to.
        )
        if self.steers and situation != self._steered_by:
            self._steered_by = situation
            engine.steer(self.tables())

    def prepare(self, sequence: Sequence, lot: float) -> None:
        """Sets what a sequence gets in the next step. A rollout reaches the lowest lots first."""
        sequence.in_rollout = self.rollout is not None and lot < self.rollout.share
        if not sequence.has_begun:  # From then on it keeps its k.
            sequence.k = self.qos.k_for(sequence.prompt_length, sequence.sampling.k)
