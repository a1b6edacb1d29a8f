"""Settles a run's config from what was chosen, what the run has stored, and its first model."""

import dataclasses
import fnmatch
import logging
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from moe_jax.checkpoints.loading import Checkpoint, open_checkpoint, tokenizer_of
from moe_jax.checkpoints.run_folder import RunFolder, StoredRun, with_trained_length
from moe_jax.config import (
    DERIVED_FIELDS,
    Config,
    ModelConfig,
    MoEConfig,
    check_field_names,
    chosen_fields,
)
from moe_jax.data import Tokenizer, load_tokenizer
from moe_jax.data.sources import DATA_VERSION
from moe_jax.errors import require
from moe_jax.files import local_path
from moe_jax.hub import split_revision
from moe_jax.parallel.mesh import AXES
from moe_jax.schema import flatten

log = logging.getLogger(__name__)

_MESH_FIELDS = tuple(f"mesh.{axis}" for axis in AXES)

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
    *("model.dense_layers", "moe.num_experts", "moe.router*", "moe.scores", "moe.*group*"),
)


class Start(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    source: Checkpoint | None = None  # Of the first weights, unless random or already saved.
    data_version: int = DATA_VERSION
    init_commit: str | None = None


def model_fields(model: ModelConfig, moe: MoEConfig) -> dict[str, Any]:
    moe = dataclasses.replace(moe.with_fixed_rules(), backend="auto")
    own = flatten({"model": dataclasses.asdict(model), "moe": dataclasses.asdict(moe)})
    return {name: value for name, value in own.items() if name not in DERIVED_FIELDS}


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


def _with_vocabulary(fields: dict[str, Any], tokenizer: Tokenizer) -> Config:
    vocab_size = max(Config.from_dict(fields).model.vocab_size, tokenizer.vocab_size)
    return Config.from_dict(fields | {"model.vocab_size": vocab_size})


def _from_scratch(fields: dict[str, Any]) -> Start:
    tokenizer = load_tokenizer(Config.from_dict(fields).data.tokenizer)
    config = _with_vocabulary(fields, tokenizer)
    return Start(with_trained_length(config, config.data.seq_len), tokenizer)


def _from_model(fields: dict[str, Any]) -> Start:
    source = open_checkpoint(fields["init_from"])
    name = fields.get("data.tokenizer")
    tokenizer = tokenizer_of(source, name, "data.tokenizer")
    name = name or ("bytes" if tokenizer.fingerprint == "bytes" else source.tokenizer_name)
    config = Config.from_dict(_fitted(source, fields) | {"data.tokenizer": name})
    # A published model's length is not known, and is greater than that of most fine-tuning.
    known = source.model.trained_length
    config = with_trained_length(config, known and max(known, config.data.seq_len))
    return Start(config, tokenizer, source, init_commit=source.commit)


def _kept_fields(stored: Config, chosen: dict[str, Any]) -> dict[str, Any]:
    """The run's own values for what was not chosen. Its mesh stays or goes as a whole."""
    kept = {name: value for name, value in flatten(stored.to_dict()).items() if name not in chosen}
    if chosen.keys() & _MESH_FIELDS or math.prod(stored.mesh.shape) > jax.device_count():
        kept = {name: value for name, value in kept.items() if name not in _MESH_FIELDS}
    defaults = flatten(Config().to_dict())
    implied = ("model.", "moe.", "data.tokenizer") if stored.init_from else ("model.vocab_size",)
    unusual = [
        f"{name}={value!r}"
        for name, value in kept.items()
        if value != defaults[name] and not name.startswith(implied)
    ]
    if unusual:
        log.info("Keeping the run's %s", ", ".join(unusual))
    return kept


def _resumed(folder: RunFolder, stored: StoredRun, chosen: dict[str, Any]) -> Start:
    """What contradicts the stored run is refused later, when its folder is claimed."""
    fields = _kept_fields(stored.config, chosen) | chosen
    name = fields["data.tokenizer"]
    has_copy = name == stored.config.data.tokenizer and folder.tokenizer.is_dir()
    tokenizer = load_tokenizer(str(folder.tokenizer) if has_copy else str(name))
    config = _with_vocabulary(fields, tokenizer)
    source = None
    if config.init_from == stored.config.init_from != "" and not folder.checkpoints.latest():
        first = config.init_from
        if stored.init_commit:  # The branch may have moved since.
            first = f"{split_revision(first)[0]}@{stored.init_commit}"
        source = open_checkpoint(first)
        # This refuses a model that has been replaced by one of another shape.
        _fitted(source, {k: v for k, v in fields.items() if k != "moe.group_top_k"})
    config = with_trained_length(config, stored.config.model.trained_length)
    return Start(config, tokenizer, source, stored.data_version, stored.init_commit)


def settle(settings: Config | Mapping[str, Any], folder: RunFolder | None) -> Start:
    chosen = chosen_fields(settings)
    check_field_names(chosen)
    path = chosen.get("data.path")
    if isinstance(path, str | os.PathLike) and path and not str(path).startswith("hf:"):
        # So that the run can resume from any directory.
        chosen["data.path"] = os.path.abspath(local_path(os.fspath(path)))
    if folder and (stored := folder.begun()):
        return _resumed(folder, stored, chosen)
    if folder and folder.is_run() and not chosen.keys() & {"init_from", "data.tokenizer"}:
        chosen = _kept_fields(folder.read().config, chosen) | chosen  # It stopped before a step.
    return _from_model(chosen) if chosen.get("init_from") else _from_scratch(chosen)
