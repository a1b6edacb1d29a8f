"""Models made from other models: other settings, or dense blocks turned into experts."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.config import MoEConfig
from moe_jax.errors import require
from moe_jax.model.changes import changes_from_config, require_as_configured
from moe_jax.model.transformer import Transformer, model_shapes
from moe_jax.quantization import is_quantized
from moe_jax.trees import PyTree, named_leaves, with_leaves


def with_moe_settings(model: Transformer, **changes: PyTree) -> Transformer:
    """The same modules and weights, with some fields of the `MoEConfig` changed throughout."""
    copy = with_leaves(model, named_leaves(model).values())
    for _, module in nnx.iter_modules(copy):
        for name, value in list(vars(module).items()):
            if isinstance(value, MoEConfig):
                setattr(module, name, dataclasses.replace(value, **changes))
            elif name == "backend" and "backend" in changes:
                setattr(module, name, changes["backend"])
    return copy


def _has_replaced_routers(model: Transformer) -> bool:
    return any(".router" in change for change in changes_from_config(model))


def with_top_k(model: Transformer, k: int | None) -> Transformer:
    """The same weights, with the k best experts for each token, under the model's own rules."""
    if k is None or k == model.moe.top_k:
        return model
    require(model.moe_layers, "the model is dense, so it has no k")
    moe = model.moe.with_fixed_rules()
    most = moe.num_experts * moe.top_groups // moe.num_groups
    require(1 <= k <= most, f"k must be from 1 to {most}, got {k}")
    changed = with_moe_settings(
        model, top_k=k, normalize_gates=moe.normalize_gates, group_top_k=moe.group_top_k
    )
    if model.moe.router in ("linear", "mlp") or _has_replaced_routers(model):
        return changed
    # A user's router may have derived values from k when it was built.
    built = model_shapes(changed.config, changed.moe)
    for layer, fresh in zip(changed.moe_layers.values(), built.moe_layers.values(), strict=True):
        leaves = jax.tree.leaves(layer.router)
        fits = list(map(jnp.shape, leaves)) == [a.shape for a in jax.tree.leaves(fresh.router)]
        require(fits, f"the router {moe.router!r} has weights for k = {model.moe.top_k} only")
        layer.router = with_leaves(fresh.router, leaves)
    return changed


def transplant(source: Transformer, fresh: Transformer) -> Transformer:
    """`fresh` with every weight that `source` has. Experts copy the dense block in their place."""
    given = named_leaves(source)
    for layer in fresh.moe_layers.keys() - source.moe_layers.keys():
        for name, weight in named_leaves(source.blocks[layer].ffn).items():
            copies = jnp.broadcast_to(weight, (fresh.moe.num_experts, *weight.shape))
            given[f"blocks.{layer}.ffn.experts.{name}"] = copies
    leaves = []
    for name, leaf in named_leaves(fresh).items():
        weight = given.pop(name, leaf)
        require(weight.shape == leaf.shape, f"with these settings, {name} has another shape")
        leaves.append(weight.astype(leaf.dtype))
    return with_leaves(fresh, leaves)


def upcycle(dense: Transformer, num_experts: int = 8, top_k: int = 2, seed: int = 0) -> Transformer:
    """A float32 MoE with the logits of a dense model (Komatsuzaki et al., arXiv:2212.05055).

    Its experts are copies and its gates sum to 1, so its new, random routers change nothing yet.
    """
    require(not dense.moe_layers, "only a dense model can be upcycled")
    has_floats = not any(map(is_quantized, named_leaves(dense).values()))
    require(has_floats, "a quantised model cannot be upcycled; load it with dtype='float32'")
    require_as_configured(dense, "upcycling")
    config = dataclasses.replace(dense.config, dense_layers=())
    moe = MoEConfig(
        d_expert=config.d_dense,
        num_experts=num_experts,
        top_k=top_k,
        normalize_gates=True,
        expert=dense.moe.expert,
        expert_args=dense.moe.expert_args,
    )
    return jax.jit(lambda d: transplant(d, Transformer(config, moe, rngs=nnx.Rngs(seed))))(dense)
