"""Settles a run's config from what was chosen, what the run has stored, and its first model."""

import dataclasses
import fnmatch
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from moe_jax.checkpoints.checkpoint import Checkpoint, InMemory
from moe_jax.checkpoints.loading import open_base, open_checkpoint, require_floats, tokenizer_of
from moe_jax.checkpoints.run_folder import RunFolder, StoredRun, with_trained_length
from moe_jax.config import (
    DERIVED_FIELDS,
    PART_FIELDS,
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
from moe_jax.model import Transformer
from moe_jax.model.changes import changes_from_config
from moe_jax.parallel.mesh import AXES
from moe_jax.registry import with_default_arguments
from moe_jax.schema import Fields, Value, flatten
from moe_jax.training.knobs import KNOB_FIELDS

log = logging.getLogger(__name__)

_MESH_FIELDS = tuple(f"mesh.{axis}" for axis in AXES)

# Defaults for a model that has learned something. The learning rate for a new one would undo that.
_FINE_TUNING = {"optimizer.learning_rate": 5e-5}
# With the routers frozen, a balance loss would only bend the adapters away from their task.
_LORA = {
    "optimizer.learning_rate": 3e-4,
    "optimizer.weight_decay": 0.0,
    "moe.balance_weight": 0.0,
}
_LORA_SEQ_LEN = 1024
_UPCYCLING = {"moe.num_experts": 8, "model.dense_layers": ()}

# Fields of the model that a run may set anew. The others decide what its weights mean.
_OPEN_FIELDS: tuple[str, ...] = (
    *("model.dtype", "model.remat", "model.max_positions", "model.end_tokens"),
    *("model.rope_theta", "model.rope_scaling.*", "moe.backend"),
    *("moe.top_k", "moe.estimator", "moe.temperature", "moe.noise_*", "moe.learn_noise"),
    *("moe.balance_*", "moe.z_weight", "moe.bias_*", "moe.capacity_factor"),
)
_OPEN_IN_UPCYCLING = (
    *("model.dense_layers", "moe.num_experts", "moe.router*", "moe.scores", "moe.*group*"),
)
_WITH_OWN_OPTIMIZER = (
    *("optimizer.microbatches", "optimizer.balance_over", "optimizer.max_skipped_steps"),
)


class Start(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    source: Checkpoint | None = None  # Of LoRA's base, or of first weights that are not yet saved.
    data_version: int = DATA_VERSION
    init_commit: str | None = None
    changes: Sequence[str] = ()  # In what a model in memory differs from its config's.
    began_in_memory: bool = False


def model_fields(model: ModelConfig, moe: MoEConfig) -> Fields:
    moe = dataclasses.replace(moe.with_fixed_rules(), backend="auto")
    own = flatten({"model": dataclasses.asdict(model), "moe": dataclasses.asdict(moe)})
    return {name: value for name, value in own.items() if name not in DERIVED_FIELDS}


def _overridden(base: Fields, chosen: Fields) -> Fields:
    """`base` with what was chosen. Another router, loss or expert form brings its own arguments."""
    replaced = tuple(
        f"{arguments}."
        for part, arguments in PART_FIELDS.items()
        if chosen.get(part, base.get(part)) != base.get(part)
    )
    return {name: value for name, value in base.items() if not name.startswith(replaced)} | chosen


def _lora_defaults(source: Checkpoint, chosen: Fields) -> Fields:
    context = chosen.get("model.max_positions", source.model.max_positions)
    lengths = (_LORA_SEQ_LEN, source.model.trained_length, context)
    parts = [chosen.get(name, 1) for name in ("mesh.data", "mesh.expert", "optimizer.microbatches")]
    # A wrong type is refused later, by name.
    return _LORA | {
        "data.seq_len": min(own for own in lengths if isinstance(own, int)),
        "data.batch_size": math.prod(own for own in parts if isinstance(own, int)),
    }


def _check_frozen(source: Checkpoint, wanted: Fields) -> None:
    """Refuses settings that would add parameters to LoRA's base, or take some away."""
    has_bias = wanted["moe.bias_rate"] > 0 or wanted["moe.selection_bias"]
    for name, is_kept in (
        ("moe.learn_noise", wanted["moe.learn_noise"] == source.moe.learn_noise),
        ("moe.bias_rate", has_bias == source.moe.has_selection_bias),
    ):
        require(is_kept, f"LoRA freezes all of {source.name}, so {name} cannot change")


def _fitted(source: Checkpoint, fields: Fields, is_changed: bool = False) -> Fields:
    """All fields of a run that starts from `source`, with the defaults for fine-tuning."""
    own = model_fields(source.model, with_default_arguments(source.moe))
    # A model that its config does not describe cannot be built anew with other settings.
    open_fields = KNOB_FIELDS if is_changed else _OPEN_FIELDS
    is_lora = fields.get("finetune.train") == "lora"
    if is_lora:
        fields = _lora_defaults(source, fields) | fields
    if not source.model.moe_layers and not is_changed and not is_lora:
        # Copies of one block, under gates that sum to 1, compute what that block did.
        own = {k: v for k, v in own.items() if k.startswith(("model.", "moe.expert"))}
        own |= _UPCYCLING | {"moe.d_expert": source.model.d_dense, "moe.normalize_gates": True}
        open_fields += _OPEN_IN_UPCYCLING
        require(
            fields.get("finetune.train") != "routers",
            "an upcycled model's experts are all alike, so training only its routers does nothing",
        )
    wanted = flatten(Config.from_dict(_overridden(own, fields)).to_dict())
    own = flatten(Config().to_dict()) | own
    for name in fields:
        is_open = any(fnmatch.fnmatch(name, pattern) for pattern in open_fields)
        require(
            is_open or wanted[name] == own.get(name) or not name.startswith(("model.", "moe.")),
            f"{name} is {own.get(name)!r} in {source.name}, and cannot be {wanted[name]!r}",
        )
    require(
        wanted["moe.bias_rate"] or own["moe.selection_bias"] or not own["moe.bias_rate"],
        f"{source.name} routes with a selection bias, so moe.bias_rate cannot be 0",
    )
    if is_lora:
        _check_frozen(source, wanted)
    has_learned = source.folder or source.model.trained_length or source.model.max_positions
    return wanted | (_FINE_TUNING if has_learned else {}) | fields


def _with_vocabulary(fields: Fields, tokenizer: Tokenizer) -> Config:
    vocab_size = max(Config.from_dict(fields).model.vocab_size, tokenizer.vocab_size)
    return Config.from_dict(fields | {"model.vocab_size": vocab_size})


def _from_scratch(fields: Fields) -> Start:
    tokenizer = load_tokenizer(Config.from_dict(fields).data.tokenizer)
    config = _with_vocabulary(fields, tokenizer)
    return Start(with_trained_length(config, config.data.seq_len), tokenizer)


def _from_model(source: Checkpoint, fields: Fields, changes: Sequence[str] = ()) -> Start:
    name = fields.get("data.tokenizer")
    tokenizer = tokenizer_of(source, name, "data.tokenizer")
    if not name:
        own = source.name if source.commit else str(source.tokenizer_folder)
        name = "bytes" if tokenizer.fingerprint == "bytes" else own
    config = Config.from_dict(_fitted(source, fields, bool(changes)) | {"data.tokenizer": name})
    # A published model's length is not known, and is greater than that of most fine-tuning.
    is_published = source.model.max_positions and not source.model.trained_length
    length = max(source.model.trained_length or 0, config.data.seq_len)
    config = with_trained_length(config, None if is_published else length)
    in_memory = isinstance(source, InMemory)
    return Start(config, tokenizer, source, DATA_VERSION, source.commit, changes, in_memory)


def _with_stored_fields(stored: Config, chosen: Fields) -> Fields:
    """The run's own values for what was not chosen. Its mesh stays or goes as a whole."""
    fields = _overridden(flatten(stored.to_dict()), chosen)
    if chosen.keys() & _MESH_FIELDS or math.prod(stored.mesh.shape) > jax.device_count():
        fields = {k: v for k, v in fields.items() if k in chosen or k not in _MESH_FIELDS}
    defaults = flatten(Config().to_dict())
    implied = ("model.", "moe.", "data.tokenizer") if stored.init_from else ("model.vocab_size",)
    unusual = [
        f"{name}={value!r}"
        for name, value in fields.items()
        if name not in chosen and value != defaults.get(name) and not name.startswith(implied)
    ]
    if unusual:
        log.info("Keeping the run's %s", ", ".join(unusual))
    return fields


def _first_model(stored: StoredRun, fields: Fields) -> Checkpoint:
    """The `init_from` of a run that has no checkpoint yet."""
    name = stored.config.init_from
    if stored.init_commit:  # The branch may have moved since.
        name = f"{split_revision(name)[0]}@{stored.init_commit}"
    source = open_checkpoint(name)
    # This refuses a model that has been replaced by one of another shape.
    _fitted(source, {k: v for k, v in fields.items() if k != "moe.group_top_k"})
    return source


def _resumed(
    folder: RunFolder,
    stored: StoredRun,
    chosen: Fields,
    given: InMemory | None,
    changes: Sequence[str],
) -> Start:
    """A field that contradicts the stored run is refused later, when its folder is claimed."""
    has_checkpoint = folder.checkpoints.latest() > 0
    needs_model = stored.changes or (stored.began_in_memory and not has_checkpoint)
    require(given or not needs_model, f"{folder} needs its model again, as train(model=...)")
    if given:
        require(stored.began_in_memory, f"the run in {folder} did not begin from this model")
        differing = set(changes) ^ set(stored.changes)
        require(
            not differing,
            f"the model is not that of the run in {folder}: "
            f"in only one of them, {min(differing, default='')}",
        )
        own = _fitted(given, chosen, bool(changes)).items()
        chosen = {k: v for k, v in own if k.startswith(("model.", "moe."))} | chosen
    fields = _with_stored_fields(stored.config, chosen)
    name = fields["data.tokenizer"]
    has_copy = name == stored.config.data.tokenizer and folder.tokenizer.is_dir()
    tokenizer = load_tokenizer(str(folder.tokenizer) if has_copy else str(name))
    config = _with_vocabulary(fields, tokenizer)
    config = with_trained_length(config, stored.config.model.trained_length)
    source: Checkpoint | None = given
    if stored.base:
        source = open_base(folder, stored.base)
    elif config.init_from == stored.config.init_from != "" and not has_checkpoint:
        source = _first_model(stored, fields)
    return Start(
        config,
        tokenizer,
        source,
        stored.data_version,
        stored.init_commit,
        changes,
        stored.began_in_memory,
    )


def _chosen(settings: Config | Mapping[str, Value], own_optimizer: bool) -> Fields:
    chosen = chosen_fields(settings)
    check_field_names(chosen)
    for name in chosen if own_optimizer else ():
        require(
            not name.startswith("optimizer.") or name in _WITH_OWN_OPTIMIZER,
            f"{name} would have no effect, since train was given an optimizer",
        )
    path = chosen.get("data.path")
    if isinstance(path, str | os.PathLike) and path and not str(path).startswith(("hf:", "gs://")):
        # So that the run can resume from any directory.
        chosen["data.path"] = os.path.abspath(local_path(os.fspath(path)))
    return chosen


def _settled(
    chosen: Fields, folder: RunFolder | None, model: Transformer | None, own_optimizer: bool
) -> Start:
    given = None
    changes: Sequence[str] = ()
    if model is not None:
        require(not chosen.get("init_from"), "give train a model or init_from, but not both")
        given = InMemory(model)
        require_floats(given, None, "training")
        changes = changes_from_config(model)
    if folder and (stored := folder.begun()):
        wanted = (
            "needs its optimizer again" if stored.own_optimizer else "has the config's optimizer"
        )
        require(own_optimizer == stored.own_optimizer, f"the run in {folder} {wanted}")
        return _resumed(folder, stored, chosen, given, changes)
    if given:
        return _from_model(given, chosen, changes)
    if folder and folder.is_run() and not chosen.keys() & {"init_from", "data.tokenizer"}:
        stopped = folder.read()  # Before its first step.
        if not stopped.began_in_memory:
            chosen = _with_stored_fields(stopped.config, chosen)
    if chosen.get("init_from"):
        return _from_model(open_checkpoint(chosen["init_from"]), chosen)
    return _from_scratch(chosen)


def settle(
    settings: Config | Mapping[str, Value],
    folder: RunFolder | None = None,
    model: Transformer | None = None,
    own_optimizer: bool = False,
) -> Start:
    start = _settled(_chosen(settings, own_optimizer), folder, model, own_optimizer)
    require(
        start.config.init_from or not start.config.finetune.is_lora,
        "finetune.train=lora needs init_from, the folder or name of the model to adapt",
    )
    moe = with_default_arguments(start.config.moe)
    return start._replace(config=dataclasses.replace(start.config, moe=moe))
