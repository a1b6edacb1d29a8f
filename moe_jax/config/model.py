"""The settings of a model."""

import dataclasses
import typing
from dataclasses import dataclass
from typing import Literal, NamedTuple

from moe_jax.config.mixers import DeltaConfig, FullAttention, LatentConfig, RopeScaling
from moe_jax.errors import require
from moe_jax.schema import (
    Arguments,
    Count,
    Index,
    Positive,
    Section,
    Weight,
)

Backend = Literal["auto", "xla", "cpu", "mosaic"]
BACKENDS: tuple[str, ...] = typing.get_args(Backend)
_NO_ARGUMENTS = Arguments()
_NOT_IN_LATENT_ATTENTION = (
    *("sliding_window", "qkv_bias", "out_bias", "qk_norm", "value_norm", "clip_qkv"),
    *("attention_gate", "attention_sinks", "full_attention"),
)


@dataclass(frozen=True, kw_only=True)
class MoEConfig(Section):
    """One Mixture-of-Experts block: its sizes, its router, its losses and its backend.

    `docs/configuration.md` explains each field, under `moe`.
    """

    _prefix = "moe."
    d_model: Count = 128  # In a Transformer, the model's own width replaces this.
    d_expert: Count = 128
    num_experts: Count = 32
    top_k: Count = 2
    num_shared_experts: Index = 0
    d_shared: Count | None = None
    gate_shared: bool = False
    branch_norm_eps: Positive | None = None
    expert: str = "swiglu"
    expert_args: Arguments = _NO_ARGUMENTS
    router: str = "linear"
    router_args: Arguments = _NO_ARGUMENTS
    router_hidden: Count = 128
    router_bias: bool = False
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize_gates: bool | None = None
    routed_scale: Positive = 1.0
    estimator: Literal["gates", "straight_through", "gumbel"] = "gates"
    temperature: Positive = 1.0
    noise_std: Weight = 0.1
    noise_decay: Weight = 1e-5
    learn_noise: bool = True
    balance_loss: str = "std_mean"
    balance_args: Arguments = _NO_ARGUMENTS
    balance_weight: Weight = 0.01
    z_weight: Weight = 0.0
    bias_rate: Weight = 0.0
    bias_update: Literal["sign", "quantile"] = "sign"
    selection_bias: bool = False
    num_groups: Count = 1
    top_groups: Count = 1
    group_top_k: Count | None = None
    capacity_factor: Positive | None = None
    backend: Backend = "auto"

    @property
    def shared_width(self) -> int:
        """The hidden width of all shared experts together."""
        return self.num_shared_experts * (self.d_shared or self.d_expert)

    @property
    def has_selection_bias(self) -> bool:
        return self.selection_bias or self.bias_rate > 0

    @property
    def renormalizes(self) -> bool:
        """Whether gates sum to 1. Not by default for k = 1, whose only gate would be constant."""
        return self.top_k > 1 if self.normalize_gates is None else self.normalize_gates

    @property
    def scored_per_group(self) -> int:
        """How many of its best experts make up a group's score."""
        return self.group_top_k or max(1, self.top_k // self.top_groups)

    def with_fixed_rules(self) -> MoEConfig:
        """The same routing, whose rules for gates and groups no longer follow from k."""
        return dataclasses.replace(
            self,
            normalize_gates=self.renormalizes,
            group_top_k=self.scored_per_group if self.num_groups > 1 else None,
        )

    def _check_together(self) -> None:
        k = self.top_k
        experts = self.num_experts
        groups = self.num_groups
        require(k <= experts, f"moe.top_k ({k}) is above moe.num_experts ({experts})")
        require(
            experts % groups == 0,
            f"moe.num_groups ({groups}) must divide moe.num_experts ({experts})",
        )
        require(
            self.top_groups <= groups,
            f"moe.top_groups ({self.top_groups}) is above moe.num_groups ({groups})",
        )
        within = self.top_groups * experts // groups
        require(k <= within, f"moe.top_k ({k}) is above the {within} experts in moe.top_groups")
        require(
            self.scored_per_group <= experts // groups,
            f"moe.group_top_k ({self.group_top_k}) is above a group's {experts // groups} experts",
        )
        if self.bias_update == "quantile":
            require(
                0 < self.bias_rate <= 1,
                "moe.bias_update=quantile needs a moe.bias_rate above 0 and up to 1; try 1",
            )
            require(groups == 1, "moe.bias_update=quantile cannot balance moe.num_groups above 1")


class Heads(NamedTuple):
    """What may differ between attention layers with a window and those without."""

    size: int
    kv_heads: int
    rope_theta: float


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """The transformer around the MoE blocks: its sizes, its attention and its dtype.

    `docs/configuration.md` explains each field, under `model`.
    """

    _prefix = "model."
    vocab_size: Count = 256  # Training raises this to the tokenizer's.
    d_model: Count = 128
    num_layers: Count = 3
    num_heads: Count = 4
    num_kv_heads: Count | None = None
    head_dim: Count | None = None
    dense_layers: tuple[Index, ...] = ()
    d_dense: Count = 512
    rope_theta: Positive = 10_000.0
    rope_scaling: RopeScaling = RopeScaling()
    rope_dim: Count | None = None
    rope_interleaved: bool = False
    max_positions: Count | None = None
    trained_length: Count | None = None  # The longest rows that it has learned from, if known.
    end_tokens: tuple[Index, ...] = ()
    sliding_window: Count | None = None
    full_attention_layers: tuple[Index, ...] = ()
    full_attention: FullAttention = FullAttention()
    latent: LatentConfig = LatentConfig()
    delta: DeltaConfig = DeltaConfig()
    attention_gate: bool = False
    attention_sinks: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["none", "head", "all_heads"] = "none"
    value_norm: bool = False
    clip_qkv: Positive | None = None
    attention_scale: Positive | None = None
    embedding_scale: Positive = 1.0
    residual_scale: Positive = 1.0
    output_norms: bool = False
    layer_scales: bool = False
    logit_divisor: Positive = 1.0
    logit_cap: Positive | None = None
    norm_eps: Positive = 1e-6
    tie_embeddings: bool = False
    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.num_heads

    @property
    def rotated_size(self) -> int:
        return self.rope_dim or self.head_size

    @property
    def value_size(self) -> int:
        return self.latent.value_dim or self.head_size

    def heads(self, has_window: bool) -> Heads:
        own = FullAttention() if has_window else self.full_attention
        return Heads(
            own.head_dim or self.head_size,
            own.num_kv_heads or self.kv_heads,
            own.rope_theta or self.rope_theta,
        )

    @property
    def moe_layers(self) -> list[int]:
        return [layer for layer in range(self.num_layers) if layer not in self.dense_layers]

    @property
    def context(self) -> int | None:
        """How long a cached sequence may be. Past its original length, dynamic scaling would rotate
        the keys that are already cached."""
        scaling = self.rope_scaling
        limits = (
            self.max_positions,
            scaling.original_positions if scaling.kind == "dynamic" else None,
        )
        return min(filter(None, limits), default=None)

    @property
    def score_scale(self) -> float:
        return self.attention_scale or self.head_size**-0.5

    def window(self, layer: int) -> int | None:
        """How many positions a query of `layer` sees, its own included. None means all."""
        return None if layer in self.full_attention_layers else self.sliding_window

    def _check_heads(self, prefix: str, heads: Heads) -> None:
        head_size, kv_heads, theta = heads
        require(
            self.rope_scaling.kind != "yarn" or theta > 1,
            f"YaRN needs a {prefix}rope_theta above 1, got {theta}",
        )
        require(
            self.num_heads % kv_heads == 0,
            f"{prefix}num_kv_heads ({kv_heads}) must divide model.num_heads ({self.num_heads})",
        )
        rotated = self.rope_dim or head_size
        name = "model.rope_dim" if self.rope_dim else f"{prefix}head_dim"
        require(rotated % 2 == 0, f"rotary positions need an even {name}, got {rotated}")
        require(rotated <= head_size, f"{name} ({rotated}) is above a head's {head_size} values")
        require(
            self.rope_scaling.kind != "dynamic" or rotated > 2,
            f"dynamic RoPE scaling needs a {name} above 2",
        )

    def _check_latent(self) -> None:
        require(
            self.rope_dim and self.rope_dim < self.head_size,
            f"latent attention needs a model.rope_dim below model.head_dim ({self.head_size})",
        )
        require(self.kv_heads == self.num_heads, "latent attention has no model.num_kv_heads")
        for name in _NOT_IN_LATENT_ATTENTION:
            is_default = getattr(self, name) == getattr(ModelConfig, name)
            require(is_default, f"latent attention has no model.{name}")

    def _check_together(self) -> None:
        require(
            self.head_dim or self.d_model % self.num_heads == 0,
            f"model.num_heads ({self.num_heads}) must divide model.d_model ({self.d_model})",
        )
        self._check_heads("model.", self.heads(has_window=True))
        self._check_heads("model.full_attention.", self.heads(has_window=False))
        if self.latent.kv_rank:
            self._check_latent()
        listed = {
            "dense_layers": self.dense_layers,
            "full_attention_layers": self.full_attention_layers,
            "delta.layers": self.delta.layers,
        }
        for name, layers in listed.items():
            require(
                all(layer < self.num_layers for layer in layers),
                f"model.{name} {layers} must be below model.num_layers ({self.num_layers})",
            )
