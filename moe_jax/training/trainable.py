"""The part of a model that a run trains. Only that has gradients and optimizer moments."""

import dataclasses

import jax
import numpy as np
from flax import nnx

from moe_jax.config import FinetuneConfig
from moe_jax.model import Transformer
from moe_jax.parameters import is_trained

_TRAINED_ROLE = {"routers": "router", "experts": "expert"}


def trained_layers(config: FinetuneConfig, model: Transformer) -> list[int]:
    return [layer for layer in model.moe_layers if not config.layers or layer in config.layers]


def trainable(config: FinetuneConfig, model: Transformer) -> nnx.State:
    """Nested like the model. Of chosen experts, it has just their rows."""
    if config.train in ("all", "lora"):
        return nnx.state(model, is_trained)
    layers = trained_layers(config, model)

    def is_chosen(path: tuple[object, ...], variable: nnx.Variable) -> bool:
        info = variable.get_metadata().get("info")
        return info is not None and info.role == _TRAINED_ROLE[config.train] and path[1] in layers

    params = nnx.state(model, nnx.All(nnx.Param, is_chosen))
    if config.experts:
        return jax.tree.map(lambda stack: stack[np.unique(config.experts)], params)
    return params


def with_trainable(config: FinetuneConfig, model: Transformer, params: nnx.State) -> Transformer:
    """A copy of the model, with `params` in place of what `trainable` gives."""
    if config.experts:
        chosen = np.unique(config.experts)
        whole = trainable(dataclasses.replace(config, experts=()), model)
        params = jax.tree.map(lambda stack, rows: stack.at[chosen].set(rows), whole, params)
    copy = nnx.clone(model)
    nnx.update(copy, params)
    return copy
