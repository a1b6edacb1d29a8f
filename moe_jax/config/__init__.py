"""Frozen, validated settings. `docs/configuration.md` explains each field.

This package imports no JAX, so that the command line can refuse a bad config at once.
"""

from moe_jax.config.mixers import DeltaConfig, FullAttention, LatentConfig, RopeScaling
from moe_jax.config.model import BACKENDS, Backend, ModelConfig, MoEConfig
from moe_jax.config.run import (
    DERIVED_FIELDS,
    PART_FIELDS,
    Config,
    DataConfig,
    FinetuneConfig,
    GroupConfig,
    MeshConfig,
    OptimizerConfig,
    SpecialTokens,
    check_field_names,
    chosen_fields,
    is_argument,
)
from moe_jax.config.sampling import Sampling

__all__ = [
    "BACKENDS",
    "DERIVED_FIELDS",
    "PART_FIELDS",
    "Backend",
    "Config",
    "DataConfig",
    "DeltaConfig",
    "FinetuneConfig",
    "FullAttention",
    "GroupConfig",
    "LatentConfig",
    "MeshConfig",
    "MoEConfig",
    "ModelConfig",
    "OptimizerConfig",
    "RopeScaling",
    "Sampling",
    "SpecialTokens",
    "check_field_names",
    "chosen_fields",
    "is_argument",
]
