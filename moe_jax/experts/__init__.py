"""The expert: its form, written once over grouped products, and the backends that supply those."""

from moe_jax.experts.apply import apply_experts
from moe_jax.experts.forms import Expert
from moe_jax.experts.params import ExpertParams

__all__ = ["Expert", "ExpertParams", "apply_experts"]
