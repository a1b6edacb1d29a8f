"""The expert computation: `apply_experts`, its derivative, and one module per backend."""

from moe_jax.experts.apply import apply_experts
from moe_jax.experts.params import ExpertParams

__all__ = ["ExpertParams", "apply_experts"]
