"""How large a model is."""

from typing import NamedTuple

import jax
from flax import nnx

from moe_jax.int8 import held_as
from moe_jax.model.transformer import Transformer


class ParameterCounts(NamedTuple):
    total: int
    active: int  # Used for one token: its k experts and all else, embeddings included.


def count_parameters(model: Transformer) -> ParameterCounts:
    """Counts from shapes alone, so a model made by `nnx.eval_shape` will do."""

    def size(module: nnx.Module) -> int:
        leaves = jax.tree.leaves(nnx.state(module, nnx.Param))
        return sum(held_as(leaf, "float32").size for leaf in leaves)

    total, routed = size(model), sum(size(layer.experts) for layer in model.moe_layers.values())
    return ParameterCounts(
        total, total - routed + routed * model.moe.top_k // model.moe.num_experts
    )


def expert_bytes(model: Transformer) -> int:
    """Of one routed expert, or 0 for a dense model."""
    leaves = jax.tree.leaves([layer.experts for layer in model.moe_layers.values()][:1])
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) // model.moe.num_experts
