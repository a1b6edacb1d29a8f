"""A server's engine and policies in one process, on a clock that the test moves."""

import jax
import numpy as np

import moe_jax
from moe_jax.checkpoints.loading import open_checkpoint
from moe_jax.checkpoints.pieces import Pieces
from moe_jax.config import Sampling
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence
from moe_jax.kernels.conversion import converted
from moe_jax.offload.loading import load_for_engine
from moe_jax.offload.store import ExpertStore
from moe_jax.operations.candidates import copy_changed_experts
from moe_jax.operations.policies import Policies
from moe_jax.operations.settings import Settings
from moe_jax.operations.tenants import Tenants

TEXT = np.random.default_rng(0).integers(0, 256, 40).tolist()
ADMIN = {"admin": {"token": "t"}, "rollout": {"min_tokens": 3, "trial_every": 1, "max_kl": 9}}


class Rig:
    def __init__(self, folder, budget=None, dtype=None, mesh=None, profile=None, **settings):
        self.now = 0.0
        self.readings = {}
        self.routed = []
        settings = Settings(**settings)
        checkpoint = open_checkpoint(folder)
        tenants = Tenants(settings, [], checkpoint.model, checkpoint.moe, lambda: self.now)
        loaded = load_for_engine(checkpoint, dtype, budget, profile, tenants.reserved, mesh)
        self.store = ExpertStore(loaded, Pieces(checkpoint, dtype))
        self.ops = Policies(self.store, settings, tenants, lambda: self.readings, lambda: self.now)
        options = {"experts": loaded.cache, "tables": self.ops.tables(), "observer": self._observe}
        self.engine = Engine(
            loaded.model, max_batch=4, cache_tokens=512, chunk=160, prefix_cache=True, **options
        )
        self.store.rebind = self.engine.runner.rebind

    def _observe(self, parts, records):
        experts = np.array([record.computed.experts for record in records])
        self.routed = [experts[:, part] for part in parts.values()]
        self.ops.observe(records, max(part.stop for part in parts.values()))

    def scores(self, tenants=(0,), lot=0.0):
        """Of the text, for each tenant in one batch."""
        batch = [Sequence(TEXT, Sampling(max_tokens=0), True, tenant=t) for t in tenants]
        self.ops.tick(self.engine, 0)
        for sequence in batch:
            self.ops.prepare(sequence, lot)
        list(self.engine.run(batch, self.ops.rollout and self.ops.rollout.trial))
        return np.array([sequence.prompt_log_probs for sequence in batch])

    def damage(self, key, factor):
        weights = self.store.read(key)
        down = converted(weights.down, np.float32) * np.float32(factor)
        self.store.put(key, weights.replace(down=converted(down, weights.down.dtype)))

    def lose(self, *keys):
        """Damages experts for good."""
        self.store.reload = lambda key: None
        for key in keys:
            self.damage(key, np.nan)
            self.ops.health.check(key)

    def start(self, model, folder):
        moe_jax.export(model, folder)
        changed = copy_changed_experts(self.store, str(folder), self.ops.rollout.folder)
        self.ops.rollout.start(str(folder), changed)


def reference(model, **controls):
    logits = model([TEXT], controls=moe_jax.routing.Controls(**controls)).logits[0, :-1]
    return np.asarray(jax.nn.log_softmax(logits))[np.arange(len(TEXT) - 1), TEXT[1:]][None]
