"""A server's policies as arrays, for L MoE layers of E experts and N tenants. Changing their values
compiles nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.experts import ExpertParams
from moe_jax.model import Transformer
from moe_jax.routing import Controls


class Tables(NamedTuple):
    allowed: Any  # [L, N, E]
    forced: Any  # [L, N] an expert, or -1
    stand_ins: Any  # [L, N, E, W] who computes in an expert's place: itself, or others, then -1
    shares: Any  # [L, N, E, W] of its gate
    embeddings: Any = None  # [N, D] added to the routers' input
    penalty: Any = None  # Added to a token whose expert's output was left out: NaN fails it.
    replaced: Any = None  # [L] the expert that has a new version, or -1
    candidate: ExpertParams | None = None  # That version, as a layer of one expert.

    @classmethod
    def neutral(cls, model: Transformer, tenants: int = 1, width: int = 1) -> "Tables":
        """NumPy arrays that change no routing."""
        shape = len(model.moe_layers), tenants, model.moe.num_experts
        stand_ins, shares = np.full((*shape, width), -1, np.int32), np.zeros((*shape, width), "f")
        stand_ins[..., 0], shares[..., 0] = np.arange(shape[2]), 1
        return cls(np.ones(shape, bool), np.full(shape[:2], -1, np.int32), stand_ins, shares)


class Steering(NamedTuple):
    """The tables, as they apply to a step's T tokens."""

    tables: Tables
    tenants: Any  # [T]
    alphas: Any  # [T] the share of the replaced expert's gate that goes to its new version

    def controls(self, layer: jax.Array, top_k: jax.Array) -> Controls:
        tables, tenants = self.tables, self.tenants[None]
        embedding = None if tables.embeddings is None else tables.embeddings[tenants]
        return Controls(
            tables.allowed[layer, tenants], top_k, tables.forced[layer, tenants], embedding
        )

    def assign(self, layer: jax.Array, experts: jax.Array, gates: jax.Array) -> tuple[Any, ...]:
        """For a routing [T, K]: who computes and with what gates [T, K · W], and the new version's
        gate [T, 1] if there can be one."""
        tables, index = self.tables, (layer, self.tenants[:, None], experts)
        is_used = experts[..., None] >= 0
        experts = jnp.where(is_used, tables.stand_ins[index], -1).reshape(len(gates), -1)
        gates = (gates[..., None] * tables.shares[index]).reshape(experts.shape)
        if tables.candidate is None:
            return experts, gates, None
        alphas = jnp.where(experts == tables.replaced[layer], self.alphas[:, None], 0)
        taken = jnp.sum(gates * alphas, 1, keepdims=True)
        return jnp.where(alphas == 1, -1, experts), gates * (1 - alphas), taken
