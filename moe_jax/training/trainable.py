"""The part of a model that a run trains. Only that has gradients and optimizer moments."""

import jax
import numpy as np
from flax import nnx

from moe_jax.config import FinetuneConfig
from moe_jax.model import Transformer


def trained_layers(config: FinetuneConfig, model: Transformer) -> list[int]:
    return [layer for layer in model.moe_layers if layer in (config.layers or (layer,))]


def trainable(config: FinetuneConfig, model: Transformer) -> dict:
    """Nested like the model. Of chosen experts, it has just their rows."""
    params = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    if config.train == "all":
        return params
    name = "router" if config.train == "routers" else "experts"
    parts = {i: params["blocks"][i]["ffn"][name] for i in trained_layers(config, model)}
    if config.experts:
        parts = jax.tree.map(lambda weights: weights[np.unique(config.experts)], parts)
    return {"blocks": {i: {"ffn": {name: part}} for i, part in parts.items()}}


def with_trainable(config: FinetuneConfig, model: Transformer, params: dict) -> Transformer:
    """A copy of the model, with `params` in place of what `trainable` gives."""
    if config.experts:
        whole = trainable(FinetuneConfig(train="experts", layers=config.layers), model)
        params = jax.tree.map(
            lambda w, rows: w.at[np.unique(config.experts)].set(rows), whole, params
        )
    copy = nnx.clone(model)
    nnx.update(copy, params)
    return copy
