"""Frozen, validated settings. `docs/configuration.md` explains each field.

This module imports no JAX, so that the command line can refuse a bad config at once.
"""

import dataclasses
import difflib
import math
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from moe_jax.errors import InputError, require
from moe_jax.schema import (
    Count,
    Fraction,
    Index,
    Positive,
    Range,
    Section,
    Share,
    Weight,
    build_section,
    flatten,
    given_fields,
)

Backend = Literal["auto", "xla", "cpu", "mosaic"]
BACKENDS: tuple[str, ...] = typing.get_args(Backend)
SpecialTokens = Literal["auto", "tokens", "text"]

DERIVED_FIELDS = ("moe.d_model", "model.trained_length")  # A run sets these itself.


@dataclass(frozen=True, kw_only=True)
class MoEConfig(Section):
    """One Mixture-of-Experts block."""

    _prefix = "moe."
    d_model: Count = 128  # In a Transformer, the model's own width replaces this.
    d_expert: Count = 128
    num_experts: Count = 32
    top_k: Count = 2
    num_shared_experts: Index = 0
    d_shared: Count | None = None
    gate_shared: bool = False
    router: Literal["linear", "mlp"] = "linear"
    router_hidden: Count = 128
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize_gates: bool | None = None
    estimator: Literal["gates", "straight_through", "gumbel"] = "gates"
    temperature: Positive = 1.0
    noise_std: Weight = 0.1
    noise_decay: Weight = 1e-5
    learn_noise: bool = True
    balance_loss: Literal["std_mean", "switch", "switch_sequence"] = "std_mean"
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

    def with_fixed_rules(self) -> "MoEConfig":
        """The same routing, whose rules for gates and groups no longer follow from k."""
        return dataclasses.replace(
            self,
            normalize_gates=self.renormalizes,
            group_top_k=self.scored_per_group if self.num_groups > 1 else None,
        )

    def _check_together(self) -> None:
        k, experts, groups = self.top_k, self.num_experts, self.num_groups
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
    """The transformer around the MoE blocks."""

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
        """How long a cached sequence may be. Past its original length, dynamic scaling would turn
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


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """The corpus and how it is cut into batches."""

    _prefix = "data."
    path: str = ""
    text_field: str = "text"
    exclude: tuple[str, ...] = ()
    splits: bool = True
    tokenizer: str = "bytes"
    special_tokens: SpecialTokens = "auto"
    validation_fraction: Share = 0.02
    weights: str = ""
    batch_size: Count = 16
    seq_len: Count = 128

    @property
    def domain_weights(self) -> dict[str, float]:
        weights = {}
        for entry in filter(str.strip, self.weights.split(",")):
            name, _, number = (part.strip() for part in entry.rpartition("="))
            try:
                weight = float(number)
            except ValueError:
                weight = math.nan
            require(
                name and name not in weights and 0 <= weight < math.inf,
                f"data.weights must give each domain one weight, as in a=1,b=3; got {entry!r}",
            )
            weights[name] = weight
        return weights

    def _check_together(self) -> None:
        used = [weight for weight in self.domain_weights.values() if weight]
        require(used or not self.domain_weights, "data.weights are all 0")
        require(
            not used or max(used) <= 1e6 * min(used), "data.weights differ by over a million times"
        )


@dataclass(frozen=True, kw_only=True)
class GroupConfig(Section):
    """One parameter group's own rate and clipping norm. None takes the optimizer's."""

    learning_rate: Weight | None = None
    clip_norm: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    """AdamW, for three parameter groups: router, experts and the rest."""

    _prefix = "optimizer."
    learning_rate: Weight = 4e-3
    clip_norm: Positive = 1.0
    clip_together: bool = False
    router: GroupConfig = GroupConfig()
    experts: GroupConfig = GroupConfig()
    warmup_fraction: Fraction = 0.05
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    final_rate_fraction: Fraction = 0.1
    b1: Share = 0.9
    b2: Share = 0.95
    weight_decay: Weight = 0.1
    microbatches: Count = 1
    max_skipped_steps: Count = 5

    def _check_together(self) -> None:
        require(
            not (self.clip_together and (self.router.clip_norm or self.experts.clip_norm)),
            "with optimizer.clip_together, a group cannot have a clip_norm of its own",
        )


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(Section):
    """Which parameters are trained. No layers or no experts means all of them."""

    _prefix = "finetune."
    train: Literal["all", "routers", "experts"] = "all"
    layers: tuple[Index, ...] = ()
    experts: tuple[Index, ...] = ()

    def _check_together(self) -> None:
        require(
            not self.experts or self.train == "experts",
            "finetune.experts needs finetune.train=experts",
        )
        require(
            not self.layers or self.train != "all",
            "finetune.layers needs finetune.train=routers or experts",
        )


@dataclass(frozen=True, kw_only=True)
class MeshConfig(Section):
    """How many devices each axis of the mesh spans."""

    _prefix = "mesh."
    data: Count = 1
    expert: Count = 1
    model: Count = 1
    shard_over_data: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.data, self.expert, self.model


@dataclass(frozen=True, kw_only=True)
class Config(Section):
    """A training run."""

    steps: Count = 1000
    seed: Index = 0
    log_every: Count = 10
    eval_every: Count = 250
    eval_batches: Count = 16
    eval_spans: Count | None = None
    eval_span_tokens: Count | None = None
    checkpoint_every: Count = 250
    keep_checkpoints: Count = 3
    init_from: str = ""
    finetune: FinetuneConfig = FinetuneConfig()
    model: ModelConfig = ModelConfig()
    moe: MoEConfig = MoEConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    mesh: MeshConfig = MeshConfig()

    def _check_together(self) -> None:
        moe = dataclasses.replace(self.moe, d_model=self.model.d_model)
        object.__setattr__(self, "moe", moe)
        batch, parts, tuned = self.data.batch_size, self.optimizer.microbatches, self.finetune
        require(
            batch % parts == 0,
            f"optimizer.microbatches ({parts}) must divide data.batch_size ({batch})",
        )
        require(
            moe.top_k > 1
            or not moe.renormalizes
            or moe.estimator != "gates"
            or tuned.train == "experts",
            "moe.normalize_gates with moe.top_k = 1 leaves the router without a gradient; "
            "choose another moe.estimator, such as straight_through",
        )
        layers = set(self.model.moe_layers)
        require(
            tuned.train == "all" or (layers and set(tuned.layers) <= layers),
            f"finetune.layers {tuned.layers} must be among the MoE layers, {sorted(layers)}",
        )
        require(
            all(expert < moe.num_experts for expert in tuned.experts),
            f"finetune.experts {tuned.experts} must be below moe.num_experts ({moe.num_experts})",
        )
        positions = self.model.max_positions or self.data.seq_len
        require(
            self.data.seq_len <= positions,
            f"data.seq_len ({self.data.seq_len}) is above model.max_positions ({positions})",
        )

    @property
    def validation_sample(self) -> tuple[int, int]:
        """How many spans of held-out text a validation scores, and the tokens in each."""
        spans = self.eval_spans or self.eval_batches * self.data.batch_size
        return spans, self.eval_span_tokens or self.data.seq_len

    def to_dict(self) -> dict[str, Any]:
        """The settable fields, as nested plain values."""
        values = dataclasses.asdict(self)
        for section, name in (field.split(".") for field in DERIVED_FIELDS):
            del values[section][name]
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """From a ConfigDict, nested values or dotted names. Fields left out keep their defaults."""
        flat = chosen_fields(values)
        check_field_names(flat)
        return build_section(cls, flat, "")


@dataclass(frozen=True, kw_only=True)
class Sampling(Section):
    """How a prompt is continued.

    Attributes:
        max_tokens: the most tokens to add.
        temperature: divides the logits. At 0, the likeliest token is always taken.
        top_p: draw only from the likeliest tokens that together have this probability.
        seed: the same seed gives the same text. By default each draw is new.
        stop: strings that end the text, and are left out of it.
        k: how many experts each token gets, up to the model's own number, which is the default.
    """

    max_tokens: Index = 128
    temperature: Weight = 0.0
    top_p: Fraction = 1.0
    seed: Annotated[int, Range("at least 0", lambda v: v >= 0)] | None = None
    stop: tuple[str, ...] = ()
    k: Count | None = None

    def _check_together(self) -> None:
        require(
            len(self.stop) <= 16 and all(0 < len(stop) <= 1000 for stop in self.stop),
            "stop takes up to 16 strings, of 1 to 1,000 characters each",
        )


def chosen_fields(settings: Config | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted name, the fields that were chosen, as opposed to left at their defaults."""
    if isinstance(settings, Config):
        return {k: v for k, v in given_fields(settings).items() if k not in DERIVED_FIELDS}
    # The ConfigDict of `default_config` has every field, and notes those that are assigned.
    assigned = getattr(settings, "__dict__", {}).get("assigned_keys")
    fields: dict[str, Any] = {}
    for key, value in settings.items():
        if hasattr(value, "items"):
            fields |= chosen_fields(value, f"{prefix}{key}.")
        elif assigned is None or key in assigned:
            fields[f"{prefix}{key}"] = value
    return fields


def check_field_names(names: Iterable[str]) -> None:
    """Refuses the first dotted name that is no field, and suggests the nearest one."""
    known = flatten(Config().to_dict())
    for name in names:
        if name not in known:
            same_leaf = [field for field in known if field.split(".")[-1] == name.split(".")[-1]]
            near = same_leaf or difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {near[0]}?" if near else ""
            raise InputError(f"unknown config field {name}{hint}")
