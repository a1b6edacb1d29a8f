"""The settings that belong to one kind of mixer, or to one kind of layer."""

from dataclasses import dataclass
from typing import Literal

from moe_jax.errors import require
from moe_jax.schema import Count, Fraction, Index, Positive, Section


@dataclass(frozen=True, kw_only=True)
class RopeScaling(Section):
    """How rotary positions are stretched over a longer context than they were trained on."""

    _prefix = "model.rope_scaling."
    kind: Literal["none", "linear", "dynamic", "yarn", "llama3"] = "none"
    factor: Positive = 1.0
    original_positions: Count | None = None
    fast_turns: Positive = 32.0
    slow_turns: Positive = 1.0
    truncate: bool = True
    amplitude: Positive = 1.0

    def _check_together(self) -> None:
        require(
            self.original_positions or self.kind in ("none", "linear"),
            f"model.rope_scaling.kind={self.kind} needs model.rope_scaling.original_positions",
        )
        require(
            self.fast_turns > self.slow_turns or self.kind != "llama3",
            "model.rope_scaling.fast_turns must be above model.rope_scaling.slow_turns",
        )


@dataclass(frozen=True, kw_only=True)
class FullAttention(Section):
    """How the attention layers without a window differ. None means as in the other layers."""

    _prefix = "model.full_attention."
    head_dim: Count | None = None
    num_kv_heads: Count | None = None
    rope_theta: Positive | None = None
    rope_share: Fraction = 1.0
    keys_as_values: bool = False


@dataclass(frozen=True, kw_only=True)
class LatentConfig(Section):
    """Latent attention, which replaces the usual kind if `kv_rank` is set."""

    _prefix = "model.latent."
    kv_rank: Count | None = None
    query_rank: Count | None = None
    value_dim: Count | None = None

    def _check_together(self) -> None:
        require(
            self.kv_rank or not (self.query_rank or self.value_dim),
            "latent attention needs model.latent.kv_rank",
        )


@dataclass(frozen=True, kw_only=True)
class DeltaConfig(Section):
    """Gated DeltaNet, which takes the place of attention in `layers`."""

    _prefix = "model.delta."
    layers: tuple[Index, ...] = ()
    key_heads: Count = 4
    value_heads: Count = 4
    key_dim: Count = 32
    value_dim: Count = 32
    conv_width: Count = 4
    tiled_heads: bool = False

    def _check_together(self) -> None:
        require(
            self.value_heads % self.key_heads == 0,
            f"model.delta.key_heads ({self.key_heads}) must divide "
            f"model.delta.value_heads ({self.value_heads})",
        )
        require(self.conv_width > 1, "model.delta.conv_width must be at least 2")
