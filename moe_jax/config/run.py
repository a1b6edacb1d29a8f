"""The settings of a training run, and their fields by dotted name."""

import dataclasses
import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from moe_jax.config.model import ModelConfig, MoEConfig
from moe_jax.errors import InputError, require
from moe_jax.schema import (
    Count,
    Fields,
    Fraction,
    Index,
    Positive,
    Section,
    Share,
    Value,
    Weight,
    build_section,
    flatten,
    given_fields,
)

SpecialTokens = Literal["auto", "tokens", "text"]
Method = Literal["adamw", "muon"]
AdapterTarget = Literal["attention", "dense", "experts", "routers"]

DERIVED_FIELDS = ("moe.d_model", "model.trained_length")  # A run sets these itself.
# Each field that names a registered part, and the field that has the part's arguments.
PART_FIELDS = {
    "moe.router": "moe.router_args",
    "moe.balance_loss": "moe.balance_args",
    "moe.expert": "moe.expert_args",
}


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
    document_masks: bool = False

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
    """One parameter group's own settings. None takes the optimizer's."""

    method: Method | None = None
    learning_rate: Weight | None = None
    clip_norm: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    """AdamW or Muon, for three parameter groups: router, experts and the rest."""

    _prefix = "optimizer."
    method: Method = "adamw"
    learning_rate: Weight = 4e-3
    clip_norm: Positive = 1.0
    clip_together: bool = False
    router: GroupConfig = GroupConfig()
    experts: GroupConfig = GroupConfig()
    warmup_fraction: Fraction = 0.05
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    decay_fraction: Fraction = 1.0
    final_rate_fraction: Fraction = 0.1
    b1: Share = 0.9
    b2: Share = 0.95
    muon_momentum: Share = 0.95
    muon_steps: Count = 5
    weight_decay: Weight = 0.1
    microbatches: Count = 1
    balance_over: Literal["microbatch", "batch"] = "microbatch"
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
    train: Literal["all", "routers", "experts", "lora"] = "all"
    layers: tuple[Index, ...] = ()
    experts: tuple[Index, ...] = ()
    rank: Count = 16
    alpha: Positive = 32.0
    targets: tuple[AdapterTarget, ...] = ("attention", "dense", "experts")
    base_dtype: Literal["auto", "float32", "bfloat16", "int8", "int4"] = "auto"

    @property
    def is_lora(self) -> bool:
        return self.train == "lora"

    def _check_together(self) -> None:
        for name in ("rank", "alpha", "targets", "base_dtype"):
            is_default = getattr(self, name) == getattr(FinetuneConfig, name)
            require(is_default or self.is_lora, f"finetune.{name} needs finetune.train=lora")
        require(
            not self.experts or self.train == "experts",
            "finetune.experts needs finetune.train=experts",
        )
        require(
            not self.layers or self.train != "all",
            "finetune.layers needs finetune.train=routers, experts or lora",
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
    """All settings of a training run, in sections such as `model`, `moe`, `data` and `optimizer`.

    `docs/configuration.md` explains each field. A wrong value is refused when the config is made.
    """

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
        batch = self.data.batch_size
        parts = self.optimizer.microbatches
        tuned = self.finetune
        require(
            batch % parts == 0,
            f"optimizer.microbatches ({parts}) must divide data.batch_size ({batch})",
        )
        require(
            moe.top_k > 1
            or not moe.renormalizes
            or moe.estimator != "gates"
            or tuned.train == "experts"
            or (tuned.is_lora and "routers" not in tuned.targets),
            "moe.normalize_gates with moe.top_k = 1 leaves the router without a gradient; "
            "choose another moe.estimator, such as straight_through",
        )
        require(
            not tuned.is_lora or all(layer < self.model.num_layers for layer in tuned.layers),
            f"finetune.layers {tuned.layers} must be below model.num_layers "
            f"({self.model.num_layers})",
        )
        layers = set(self.model.moe_layers)
        require(
            tuned.train in ("all", "lora") or (layers and set(tuned.layers) <= layers),
            f"finetune.layers {tuned.layers} must be among the MoE layers, {sorted(layers)}",
        )
        require(
            all(expert < moe.num_experts for expert in tuned.experts),
            f"finetune.experts {tuned.experts} must be below moe.num_experts ({moe.num_experts})",
        )
        require(
            self.optimizer.balance_over != "batch" or moe.balance_loss != "switch_sequence",
            "moe.balance_loss=switch_sequence cannot go with optimizer.balance_over=batch",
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

    def to_dict(self) -> Fields:
        """The settable fields, as nested plain values."""
        values = dataclasses.asdict(self)
        for section, name in (field.split(".") for field in DERIVED_FIELDS):
            del values[section][name]
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Value]) -> Config:
        """From a ConfigDict, nested values or dotted names. Fields left out keep their defaults."""
        flat = chosen_fields(values)
        check_field_names(flat)
        return build_section(cls, flat, "")


def chosen_fields(settings: Config | Mapping[str, Value], prefix: str = "") -> Fields:
    """By dotted name, the fields that were chosen, as opposed to left at their defaults."""
    if isinstance(settings, Config):
        return {k: v for k, v in given_fields(settings).items() if k not in DERIVED_FIELDS}
    # The ConfigDict of `default_config` has every field, and notes those that are assigned.
    assigned = getattr(settings, "__dict__", {}).get("assigned_keys")
    fields: Fields = {}
    for key, value in settings.items():
        if hasattr(value, "items"):
            fields |= chosen_fields(value, f"{prefix}{key}.")
        elif assigned is None or key in assigned:
            fields[f"{prefix}{key}"] = value
    return fields


def is_argument(name: str) -> bool:
    """Whether a dotted name is that of a registered part's argument."""
    return name.rpartition(".")[0] in PART_FIELDS.values()


def check_field_names(names: Iterable[str]) -> None:
    """Refuses the first dotted name that is no field, and suggests the nearest one."""
    known = flatten(Config().to_dict())
    for name in names:
        require(
            name not in PART_FIELDS.values(), f"give each argument by itself, as {name}.NAME=VALUE"
        )
        if name not in known and not is_argument(name):
            same_leaf = [field for field in known if field.split(".")[-1] == name.split(".")[-1]]
            near = same_leaf or difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {near[0]}?" if near else ""
            raise InputError(f"unknown config field {name}{hint}")
