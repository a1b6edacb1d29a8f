"""A server's policies as arrays, for L MoE layers of E experts and N tenants. Changing their values
compiles nothing."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.experts import ExpertParams
from moe_jax.experts.placement import Placement
from moe_jax.model import Transformer
from moe_jax.routing import Controls
from moe_jax.trees import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tables[ArrayKind: (np.ndarray, jax.Array)]:
    """Every layer's `Controls` by tenant, and its `Placement`.

    The placement has a row for each tenant. With a candidate, N more follow, for the tenants'
    requests that a rollout has reached.
    """

    allowed: ArrayKind  # [L, N, E]
    forced: ArrayKind  # [L, N] an expert, or -1
    experts: ArrayKind  # [L, R, E, W]
    shares: ArrayKind  # [L, R, E, W]
    embeddings: ArrayKind | None = None  # [N, D] added to the routers' input
    candidate: ExpertParams | None = None
    guard: bool = dataclasses.field(default=True, metadata={"static": True})


def neutral_tables(model: Transformer, tenants: int = 1, width: int = 1) -> Tables[np.ndarray]:
    """Tables that change no routing, with room for `width` stand-ins."""
    shape = (len(model.moe_layers), tenants, model.moe.num_experts)
    experts = np.full((*shape, width), -1, np.int32)
    experts[..., 0] = np.arange(model.moe.num_experts)
    shares = np.zeros((*shape, width), np.float32)
    shares[..., 0] = 1
    return Tables(np.ones(shape, bool), np.full(shape[:2], -1, np.int32), experts, shares)


def with_candidate(
    tables: Tables[np.ndarray], candidate: ExpertParams, layer: int, expert: int, alpha: float
) -> Tables[np.ndarray]:
    """Adds the rows in which the candidate gets the part `alpha` of that expert's every share."""
    _, tenants, count, _ = tables.experts.shape
    one_more = ((0, 0), (0, 0), (0, 0), (0, 1))
    experts = np.pad(np.tile(tables.experts, (1, 2, 1, 1)), one_more, constant_values=count)
    shares = np.pad(np.tile(tables.shares, (1, 2, 1, 1)), one_more)
    reached = shares[layer, tenants:]
    moved = np.where(experts[layer, tenants:] == expert, np.float32(alpha) * reached, 0)
    reached -= moved
    reached[..., -1] = moved.sum(-1)
    return dataclasses.replace(tables, experts=experts, shares=shares, candidate=candidate)


class Steering(NamedTuple):
    """The tables, as they apply to a step's T tokens."""

    tables: Tables[jax.Array]
    tenants: Array  # [T]
    in_rollout: Array  # [T] whether each gets the candidate

    def controls(self, layer: jax.Array, top_k: jax.Array) -> Controls:
        tables = self.tables
        tenants = self.tenants[None]
        embedding = None if tables.embeddings is None else tables.embeddings[tenants]
        return Controls(
            tables.allowed[layer, tenants], top_k, tables.forced[layer, tenants], embedding
        )

    def placement(self, layer: jax.Array) -> Placement:
        tables = self.tables
        rows = self.tenants + jnp.where(self.in_rollout, tables.allowed.shape[1], 0)
        return Placement(
            tables.experts[layer], tables.shares[layer], rows, tables.candidate, guard=tables.guard
        )
