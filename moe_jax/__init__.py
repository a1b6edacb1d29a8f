"""Mixture-of-Experts language models in JAX.

The public names load on first use, so that the command line starts fast.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moe_jax.checkpoints.export import export
    from moe_jax.checkpoints.families import Family
    from moe_jax.checkpoints.loading import load
    from moe_jax.checkpoints.saving import save
    from moe_jax.config import Config, ModelConfig, MoEConfig
    from moe_jax.experts import Expert, ExpertParams, apply_experts
    from moe_jax.inference.evaluation import evaluate
    from moe_jax.inference.generator import Generator
    from moe_jax.model import MoE, Router, Transformer, upcycle
    from moe_jax.registry import (
        register_balance_loss,
        register_expert,
        register_family,
        register_router,
    )
    from moe_jax.training.loop import train
    from moe_jax.workflows.compress import compress
    from moe_jax.workflows.profile import profile
    from moe_jax.workflows.quantize import quantize

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Expert",
    "ExpertParams",
    "Family",
    "Generator",
    "MoE",
    "MoEConfig",
    "ModelConfig",
    "Router",
    "Transformer",
    "apply_experts",
    "compress",
    "evaluate",
    "export",
    "load",
    "profile",
    "quantize",
    "register_balance_loss",
    "register_expert",
    "register_family",
    "register_router",
    "save",
    "train",
    "upcycle",
]

_HOMES = {
    "checkpoints.export": ("export",),
    "checkpoints.families": ("Family",),
    "checkpoints.loading": ("load",),
    "checkpoints.saving": ("save",),
    "config": ("Config", "ModelConfig", "MoEConfig"),
    "experts": ("Expert", "ExpertParams", "apply_experts"),
    "inference.evaluation": ("evaluate",),
    "inference.generator": ("Generator",),
    "model": ("MoE", "Router", "Transformer", "upcycle"),
    "registry": ("register_balance_loss", "register_expert", "register_family", "register_router"),
    "training.loop": ("train",),
    "workflows.compress": ("compress",),
    "workflows.profile": ("profile",),
    "workflows.quantize": ("quantize",),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"moe_jax.{module}"), name)
    raise AttributeError(f"module 'moe_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
