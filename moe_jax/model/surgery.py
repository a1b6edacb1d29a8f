"""Models made from other models: another k, or dense blocks turned into experts."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.config import MoEConfig
from moe_jax.errors import require
from moe_jax.int8 import is_int8
from moe_jax.model.transformer import Transformer, model_shapes
from moe_jax.trees import named_leaves, with_leaves


def with_top_k(model: Transformer, k: int | None) -> Transformer:
    """The same weights, with k experts for each token. The rule for gates stays as it was."""
    if k in (None, model.moe.top_k):
        return model
    require(model.moe_layers, "the model is dense, so it has no k")
    moe = model.moe
    most = moe.num_experts * moe.top_groups // moe.num_groups
    require(k is not None and 1 <= k <= most, f"k must be from 1 to {most}, got {k}")
    moe = dataclasses.replace(moe, top_k=k, normalize_gates=moe.renormalizes)  # type: ignore[arg-type]
    return with_leaves(model_shapes(model.config, moe), jax.tree.leaves(model))


def transplant(source: Transformer, fresh: Transformer) -> Transformer:
    """`fresh` with every weight that `source` has. Experts copy the dense block in their place."""
    given = named_leaves(source)

    def choose(name: str, leaf: jax.Array) -> jax.Array:
        found = given.get(name, given.get(name.replace("ffn.experts.", "ffn."), leaf))
        return jnp.broadcast_to(found, leaf.shape).astype(leaf.dtype)

    leaves = named_leaves(fresh)
    return with_leaves(fresh, map(choose, leaves, leaves.values()))


def upcycle(dense: Transformer, num_experts: int = 8, top_k: int = 2, seed: int = 0) -> Transformer:
    """A float32 MoE with the logits of a dense model (Komatsuzaki et al., arXiv:2212.05055).

    Its experts are copies and its gates sum to 1, so its new, random routers change nothing yet.
    """
    require(not dense.moe_layers, "only a dense model can be upcycled")
    require(not is_int8(dense.embedding), "an int8 model cannot be upcycled; load it in floats")
    config = dataclasses.replace(dense.config, dense_layers=())
    moe = MoEConfig(
        d_expert=config.d_dense, num_experts=num_experts, top_k=top_k, normalize_gates=True
    )
    return jax.jit(lambda d: transplant(d, Transformer(config, moe, rngs=nnx.Rngs(seed))))(dense)
