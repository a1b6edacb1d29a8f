"""Joins the policies into the tables that steer the engine. It runs on the engine's thread."""

import logging
from collections.abc import Callable, Iterable

import numpy as np

from moe_jax.checkpoints.identity import check_made_for
from moe_jax.checkpoints.stand_ins import read_stand_ins
from moe_jax.experts import ExpertParams
from moe_jax.inference.blocks import Batch, Routed
from moe_jax.inference.engine import Engine
from moe_jax.inference.runner import Runner
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.steering import Tables
from moe_jax.inference.store import ExpertStore
from moe_jax.serving.health import MAX_NEIGHBOURS, Health
from moe_jax.serving.qos import QoS
from moe_jax.serving.rollout import STATE_FILE, Rollout
from moe_jax.serving.sensors import Sensors
from moe_jax.serving.settings import Settings
from moe_jax.serving.tenants import Tenants
from moe_jax.serving.trials import Evidence

log = logging.getLogger(__name__)


class Operations:
    """Health, QoS and the rollout of one model, and what they mean for each tenant.

    Attributes:
        steers: whether any policy needs the tables.
        can_serve: [N] whether each tenant has k healthy experts in every layer.
    """

    def __init__(
        self, store: ExpertStore, settings: Settings, tenants: Tenants, sensors: Sensors,
        clock: Callable[[], float],
    ) -> None:  # fmt: skip
        model, folder = store.loaded.model, settings.state
        self.store, self._tenants, self._model = store, tenants, model
        self.qos = QoS(settings.qos, model.moe.top_k, sensors, clock)
        plan = settings.qos.stand_ins
        self._plan = read_stand_ins(plan, model) if plan else None
        if settings.tenant_embeddings:
            check_made_for(model, settings.tenant_embeddings, "tenants")
        # What an earlier rollout installed is served even if administration is now off.
        self.rollout = None
        if folder and (settings.admin.token or (folder / STATE_FILE).exists()):
            self.rollout = Rollout(store, settings.rollout, folder, clock)
        self.health = Health(store, settings.health, clock) if settings.health.enabled else None
        if self.rollout:
            self.rollout.health = self.health
        self._width = MAX_NEIGHBOURS if self.health and self.health.neighbours else 1
        shapes = store.pieces.expert_shapes
        self._no_candidate = ExpertParams._make(np.zeros((1, *s), dtype) for s, dtype in shapes)
        self.steers = bool(self.health or self.rollout or plan or settings.tenants)
        self._steered_by: tuple = ()
        self.can_serve = np.ones(len(tenants.names), bool)

    @property
    def broken(self) -> np.ndarray:
        """[L, E]"""
        broken = np.zeros(self.store.shape, bool)
        broken.flat[list(self.health.open) if self.health else []] = True
        return broken

    def _stand_in(
        self, tables: Tables, usable: np.ndarray, layer: int, expert: int, others: list
    ) -> None:
        """Gives an expert's gate to the best of `others` that each tenant may use, or masks it."""
        for tenant in np.flatnonzero(self._tenants.allowed[layer, :, expert]):
            chosen = [pair for pair in others if usable[layer, tenant, pair[0]]][: self._width]
            tables.allowed[layer, tenant, expert] = bool(chosen)
            for slot, (other, weight) in enumerate(chosen):
                tables.stand_ins[layer, tenant, expert, slot] = other
                tables.shares[layer, tenant, expert, slot] = weight / sum(w for _, w in chosen)

    def tables(self) -> Tables:
        tenants, (layers, count), k = self._tenants, self.store.shape, self._model.moe.top_k
        broken = self.broken
        usable = tenants.allowed & ~broken[:, None]
        lacks = usable.sum(2) < k
        for layer, tenant in np.argwhere(lacks & self.can_serve):
            layer, name = self.store.layers[layer], tenants.names[tenant]
            log.error(
                "Layer %d has fewer than %d healthy experts for the tenant %s", layer, k, name
            )
        self.can_serve = ~lacks.any(0)
        cold = np.zeros_like(broken)
        if self._plan is not None and self.qos.uses_stand_ins:
            cold = (self._plan != np.arange(count)) & ~tenants.reserved
            cold &= ((usable & ~cold[:, None]).sum(2) >= k).all(1, keepdims=True)
            usable &= ~cold[:, None]
        tables = Tables.neutral(self._model, len(tenants.names), self._width)
        tables.allowed[:] = tenants.allowed
        for layer, expert in np.argwhere(broken | cold).tolist():
            others = self.health.neighbours.get(layer * count + expert, []) if self.health else []
            if self._plan is not None and cold[layer, expert]:
                others = [(other, 1) for other in [self._plan[layer, expert]] if other >= 0]
            self._stand_in(tables, usable, layer, expert, others)
        if self.store.loaded.cache:
            self.store.loaded.cache.shunned = broken | cold
        may_force = np.take_along_axis(tables.allowed, tenants.forced[..., None], 2)[..., 0]
        tables = tables._replace(
            forced=np.where(may_force, tenants.forced, -1), embeddings=tenants.embeddings
        )
        if not self.health:  # Nothing would tell of an output that was left out.
            tables = tables._replace(penalty=np.float32(np.nan))
        if not self.rollout:
            return tables
        replaced, weights = np.full(layers, -1, np.int32), self._no_candidate
        if self.rollout.candidate:
            key, weights = self.rollout.candidate
            replaced[key // count] = key % count
        return tables._replace(replaced=replaced, candidate=weights)

    def warm_up(self, engine: Engine) -> None:
        def trial(runner: Runner, batch: Batch) -> None:
            Evidence().add(runner, batch, 0, 1)

        self.store.rebind = engine.runner.bind
        engine.warm_up(trial if self.rollout else None)
        if self.rollout:
            self.rollout.resume()

    def observe(self, experts: np.ndarray, layers: list[Routed]) -> None:
        """Takes a step's routing, with the experts [L, T, K] of its real tokens."""
        if self.rollout:
            self.rollout.observe(layers)
        if not self.health:
            return
        count = experts.shape[1]
        norms = np.stack([np.asarray(layer.norms)[:count] for layer in layers])
        used = experts >= 0
        if not np.isfinite(norms).all():  # An expert is not to blame for its input.
            used &= np.isfinite([np.asarray(layer.gates)[:count] for layer in layers])
        keys = experts + self.store.shape[1] * np.arange(len(layers))[:, None, None]
        self.health.observe(keys[used], norms[used])

    def tick(self, engine: Engine, queue_seconds: float) -> None:
        """Between steps, and often while there are none."""
        if self.health:
            self.health.tick()
        if self.rollout:
            self.rollout.tick()
        self.qos.tick(queue_seconds)
        rollout = self.rollout if self.rollout and self.rollout.candidate else None
        situation = (
            set(self.health.open) if self.health else None,
            self.qos.uses_stand_ins,
            rollout and rollout.state.experts[rollout.state.done],
        )
        if self.steers and situation != self._steered_by:
            self._steered_by = situation
            engine.steer(self.tables())

    def prepare(self, sequences: Iterable[Sequence]) -> None:
        """Sets what each gets in the next step. Its k is settled when it begins."""
        share, alpha = (self.rollout.share, self.rollout.alpha) if self.rollout else (0, 0)
        for sequence in sequences:
            sequence.alpha = alpha if sequence.owner.lot < share else 0
            if not sequence.has_begun:
                sequence.k = self.qos.k_for(sequence.prompt_length, sequence.sampling.k)
