"""Mixture-of-Experts language models in JAX.

The public names load on first use, so that the command line starts fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_jax.checkpoints.export import export
    from moe_jax.checkpoints.loading import load
    from moe_jax.config import Config, ModelConfig, MoEConfig
    from moe_jax.experts import ExpertParams, apply_experts
    from moe_jax.inference.evaluation import evaluate
    from moe_jax.inference.generator import Generator
    from moe_jax.model import MoE, Transformer, upcycle
    from moe_jax.workflows.compress import compress
    from moe_jax.workflows.profile import profile

__version__ = "0.1.0"
__all__ = [
    "Config",
    "ExpertParams",
    "Generator",
    "MoE",
    "MoEConfig",
    "ModelConfig",
    "Transformer",
    "apply_experts",
    "compress",
    "evaluate",
    "export",
    "load",
    "profile",
    "upcycle",
]

_HOMES = {
    "checkpoints.export": ("export",),
    "checkpoints.loading": ("load",),
    "config": ("Config", "ModelConfig", "MoEConfig"),
    "experts": ("ExpertParams", "apply_experts"),
    "inference.evaluation": ("evaluate",),
    "inference.generator": ("Generator",),
    "model": ("MoE", "Transformer", "upcycle"),
    "workflows.compress": ("compress",),
    "workflows.profile": ("profile",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"moe_jax.{module}"), name)
    raise AttributeError(f"module 'moe_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
