"""Settles a run's config. With `init_from`, the model decides its own shape and tokenizer."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from typing import Any, NamedTuple

from moe_jax.checkpoints.loading import Checkpoint, open_checkpoint, tokenizer_of
from moe_jax.checkpoints.run_folder import RunFolder, SavedStep
from moe_jax.config import Config, ModelConfig, MoEConfig, check_field_names
from moe_jax.data import Tokenizer, load_tokenizer
from moe_jax.errors import require
from moe_jax.schema import flatten

# Defaults for a model that has learned something. The rate for a new one would undo that.
_FINE_TUNING = {"optimizer.learning_rate": 5e-5}
_UPCYCLING = {"moe.num_experts": 8, "model.dense_layers": ()}

# Fields of the model that a run may set anew. The others decide what its weights mean.
_OPEN_FIELDS: tuple[str, ...] = (
    *("model.dtype", "model.remat", "model.max_positions", "model.end_tokens", "model.rope_*"),
    "moe.backend",
    *("moe.top_k", "moe.estimator", "moe.temperature", "moe.noise_*", "moe.learn_noise"),
    *("moe.balance_*", "moe.z_weight", "moe.bias_rate", "moe.capacity_factor"),
)
_OPEN_IN_UPCYCLING = (
    *("model.dense_layers", "moe.num_experts", "moe.router*", "moe.scores", "moe.*_groups"),
)


class Start(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    source: Checkpoint | None  # Of the first weights, unless they are random or the run resumes.


def changed_fields(config: Config) -> dict[str, Any]:
    defaults = flatten(Config().to_dict())
    return {k: v for k, v in flatten(config.to_dict()).items() if v != defaults[k]}


def model_fields(model: ModelConfig, moe: MoEConfig) -> dict[str, Any]:
    moe = dataclasses.replace(moe, backend="auto", normalize_gates=moe.renormalizes)
    own = flatten({"model": dataclasses.asdict(model), "moe": dataclasses.asdict(moe)})
    del own["moe.d_model"]
    return own


def _fitted(source: Checkpoint, fields: dict[str, Any]) -> dict[str, Any]:
    own, open_fields = model_fields(source.model, source.moe), _OPEN_FIELDS
    if not source.model.moe_layers:
        # Copies of one block, under gates that sum to 1, compute what that block did.
        own = {name: value for name, value in own.items() if name.startswith("model.")}
        own |= _UPCYCLING | {"moe.d_expert": source.model.d_dense, "moe.normalize_gates": True}
        open_fields += _OPEN_IN_UPCYCLING
        require(
            fields.get("finetune.train") != "routers",
            "an upcycled model's experts are all alike, so training only its routers does nothing",
        )
    wanted = flatten(Config.from_dict(own | fields).to_dict())
    own = flatten(Config().to_dict()) | own
    for name in fields:
        is_open = any(fnmatch.fnmatch(name, pattern) for pattern in open_fields)
        require(
            is_open or wanted[name] == own[name] or not name.startswith(("model.", "moe.")),
            f"{name} is {own[name]!r} for init_from={source.name}, and cannot be {wanted[name]!r}",
        )
    require(
        wanted["moe.bias_rate"] or not own["moe.bias_rate"],
        f"{source.name} routes with a selection bias, so moe.bias_rate cannot be 0",
    )
    return wanted | _FINE_TUNING | fields


def settle(settings: Config | Mapping[str, Any], folder: RunFolder | None) -> Start:
    """`settings` holds the fields that were chosen. In a `Config`, those that are not defaults."""
    fields = changed_fields(settings) if isinstance(settings, Config) else flatten(settings)
    check_field_names(fields)
    if not fields.get("init_from"):
        config = Config.from_dict(fields)
        tokenizer = load_tokenizer(config.data.tokenizer)
        vocab = {"model.vocab_size": max(config.model.vocab_size, tokenizer.vocab_size)}
        return Start(Config.from_dict(fields | vocab), tokenizer, None)

    name = fields.get("data.tokenizer")
    # Once a run has a checkpoint, it no longer needs the model that it began from.
    if folder and folder.checkpoints.latest():
        stored = flatten(folder.read().config.to_dict())
        kept = {
            k: v for k, v in stored.items() if k.startswith(("model.", "moe.", "data.tokenizer"))
        }
        own = SavedStep(folder.path, None)
        tokenizer = tokenizer_of(own, None if name == stored["data.tokenizer"] else name)
        return Start(Config.from_dict(_FINE_TUNING | kept | fields), tokenizer, None)
    source = open_checkpoint(fields["init_from"])
    tokenizer = tokenizer_of(source, name, "data.tokenizer")
    name = name or ("bytes" if tokenizer.fingerprint == "bytes" else source.tokenizer_name)
    return Start(
        Config.from_dict(_fitted(source, fields) | {"data.tokenizer": name}), tokenizer, source
    )
