"""Models made from other models: another k, or dense blocks turned into experts."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.config import MoEConfig
from moe_jax.errors import InputError, require
from moe_jax.int8 import held_as, is_int8
from moe_jax.model.transformer import Transformer, model_shapes
from moe_jax.trees import named_leaves, with_leaves


def _description(model: Transformer) -> dict[str, object]:
    """By path: each module's class and settings, and each array's shape."""
    found: dict[str, object] = {}
    for path, module in nnx.iter_modules(model):
        name = ".".join(map(str, ("model", *path)))
        found[name] = type(module)
        for attribute, value in vars(module).items():
            if not (attribute.startswith("_") or isinstance(value, nnx.Module | nnx.Variable)):
                found[f"{name}.{attribute}"] = value
    for name, leaf in named_leaves(model).items():
        shape = held_as(leaf, "float32").shape
        # Behind an expert cache, the model has none of the experts itself.
        found[f"model.{name}"] = shape[1:] if ".experts." in name else shape
    return found


def require_stock(model: Transformer) -> None:
    """Refuses a model that its config does not describe, before it is rebuilt from that config."""
    own = _description(model)
    stock = _description(model_shapes(model.config, model.moe))
    for name in stock | own:
        if name in stock and name in own and stock[name] == own[name]:
            continue
        kind = own.get(name)
        change = f"is a {kind.__name__}" if isinstance(kind, type) else "has been changed"
        raise InputError(
            f"{name} {change}, and only a model that is built from its config alone is supported "
            "here; call the model itself instead"
        )


def with_top_k(model: Transformer, k: int | None) -> Transformer:
    """The same weights, with the k best experts for each token, under the model's own rules."""
    if k is None or k == model.moe.top_k:
        return model
    require(model.moe_layers, "the model is dense, so it has no k")
    require_stock(model)
    moe = model.moe
    most = moe.num_experts * moe.top_groups // moe.num_groups
    require(1 <= k <= most, f"k must be from 1 to {most}, got {k}")
    moe = dataclasses.replace(moe.with_fixed_rules(), top_k=k)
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
    require_stock(dense)
    config = dataclasses.replace(dense.config, dense_layers=())
    moe = MoEConfig(
        d_expert=config.d_dense, num_experts=num_experts, top_k=top_k, normalize_gates=True
    )
    return jax.jit(lambda d: transplant(d, Transformer(config, moe, rngs=nnx.Rngs(seed))))(dense)
