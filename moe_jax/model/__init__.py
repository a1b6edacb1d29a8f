"""The model, as Flax NNX modules that own parameters and call the pure functions.

Axes: B batch, S sequence, D model width, F hidden width, H heads, V vocabulary, E experts.
Modules compute in their input's dtype, whatever their parameters are stored in.
"""

from moe_jax.model.counts import ParameterCounts, count_parameters
from moe_jax.model.moe import MoE, SelectionBias
from moe_jax.model.surgery import upcycle, with_top_k
from moe_jax.model.transformer import Output, Transformer, model_shapes

__all__ = [
    "MoE",
    "Output",
    "ParameterCounts",
    "SelectionBias",
    "Transformer",
    "count_parameters",
    "model_shapes",
    "upcycle",
    "with_top_k",
]
