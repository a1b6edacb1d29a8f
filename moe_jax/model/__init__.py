"""The model, as Flax NNX modules that own parameters and call the pure functions.

Axes: B batch, S sequence, D model width, F hidden width, H heads, V vocabulary, E experts.
Modules compute in their input's dtype, whatever their parameters are stored in.
"""

from moe_jax.model.block import Block
from moe_jax.model.counts import ParameterCounts, count_parameters
from moe_jax.model.mixers import Mixer
from moe_jax.model.moe import MoE
from moe_jax.model.router import Router, SelectionBias
from moe_jax.model.specs import LayerSpec, layer_specs
from moe_jax.model.surgery import upcycle, with_top_k
from moe_jax.model.transformer import Output, Transformer, model_shapes

__all__ = [
    "Block",
    "LayerSpec",
    "Mixer",
    "MoE",
    "Output",
    "ParameterCounts",
    "Router",
    "SelectionBias",
    "Transformer",
    "count_parameters",
    "layer_specs",
    "model_shapes",
    "upcycle",
    "with_top_k",
]
