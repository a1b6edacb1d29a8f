"""The settings of a model."""

import dataclasses
import typing
from dataclasses import dataclass
from typing import Literal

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
    expert: str = "swiglu"
    expert_args: Arguments = _NO_ARGUMENTS
    router: str = "linear"
    router_args: Arguments = _NO_ARGUMENTS
    router_hidden: Count = 128
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize_gates: bool | None = None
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
    max_positions: Count | None = None
    trained_length: Count | None = None  # The longest rows that it has learned from, if known.
    end_tokens: tuple[Index, ...] = ()
    sliding_window: Count | None = None
    full_attention_layers: tuple[Index, ...] = ()
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["none", "head", "all_heads"] = "none"
    clip_qkv: Positive | None = None
    attention_scale: Positive | None = None
    embedding_scale: Positive = 1.0
    residual_scale: Positive = 1.0
    logit_divisor: Positive = 1.0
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

    def _check_together(self) -> None:
        heads = self.num_heads
        require(
            self.head_dim or self.d_model % heads == 0,
            f"model.num_heads ({heads}) must divide model.d_model ({self.d_model})",
        )
        require(
            heads % self.kv_heads == 0,
            f"model.num_kv_heads ({self.kv_heads}) must divide model.num_heads ({heads})",
        )
        require(
            self.head_size % 2 == 0,
            f"rotary positions need an even model.head_dim, got {self.head_size}",
        )
        require(
            self.rope_scaling.kind != "yarn" or self.rope_theta > 1,
            f"YaRN needs a model.rope_theta above 1, got {self.rope_theta}",
        )
        require(
            self.rope_scaling.kind != "dynamic" or self.head_size > 2,
            "dynamic RoPE scaling needs a model.head_dim above 2",
        )
        for name in ("dense_layers", "full_attention_layers"):
            layers = getattr(self, name)
            require(
                all(layer < self.num_layers for layer in layers),
                f"model.{name} {layers} must be below model.num_layers ({self.num_layers})",
            )
