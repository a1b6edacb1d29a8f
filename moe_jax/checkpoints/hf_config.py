"""Between our settings and a Hugging Face config.json, as transformers 4 or 5 writes it."""

import dataclasses
import json
import re
from pathlib import Path

from moe_jax.checkpoints import hf_rope
from moe_jax.checkpoints.families import Family
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import InputError, require
from moe_jax.files import read_json
from moe_jax.registry import EXPERTS, FAMILIES, ROUTERS
from moe_jax.schema import Fields, Value, build_section, flatten

MAX_LAYERS = 1024
MAX_EXPERTS = 65536
WITHOUT_NOISE = {"moe.noise_std": 0.0, "moe.learn_noise": False}  # As published routers are.
_GENERATION_FILE = "generation_config.json"
_TRAINED_LENGTH = "moe_jax_trained_length"  # transformers keeps a key that it does not know.
# To transformers, these are one key.
_EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


def read_generation_settings(folder: Path) -> Fields:
    file = folder / _GENERATION_FILE
    return read_json(file) if file.exists() else {}


def write_generation_settings(folder: Path, settings: Fields) -> None:
    file = folder / _GENERATION_FILE
    if settings:
        file.write_text(json.dumps(settings, indent=2))
    else:
        file.unlink(missing_ok=True)


def check_limits(layers: int, experts: int) -> None:
    require(
        layers <= MAX_LAYERS and experts <= MAX_EXPERTS,
        f"the limits are {MAX_LAYERS:,} layers and {MAX_EXPERTS:,} experts",
    )


def _refuse_unsupported(family: Family, theirs: Fields) -> None:
    for key, allowed in family.only.items():
        require(theirs.get(key) in (None, *allowed), f"{key}={theirs.get(key)!r} is not supported")


def _built(family: Family, ours: Fields) -> tuple[ModelConfig, MoEConfig]:
    try:
        return build_section(ModelConfig, ours, "model."), build_section(MoEConfig, ours, "moe.")
    except InputError as error:  # In the checkpoint's own words.
        keys = {field: key.name for field, key in family.keys.items()}
        raise InputError(re.sub(r"[\w.]+", lambda m: keys.get(m[0], m[0]), str(error))) from None


def text_model(theirs: Fields) -> Fields:
    """A multimodal model's config.json, with its text model's keys beside the others."""
    inner = theirs.get("text_config")
    if not isinstance(inner, dict):
        return theirs
    outer = ("model_type", "tie_word_embeddings", "eos_token_id")
    return theirs | inner | {key: theirs[key] for key in outer if theirs.get(key) is not None}


def family_name(model_type: Value) -> str:
    for name, kind in FAMILIES.entries().items():
        if model_type and model_type in (name, kind.text_type, *kind.other_types):
            return name
    raise InputError(
        f"unknown model_type {model_type!r}; the families are {', '.join(FAMILIES.entries())}, "
        "and --plugin=FILE can register another"
    )


def _check_counts(family: Family, ours: Fields) -> None:
    """Before anything is made for each layer."""
    counts = {k: v for k, v in ours.items() if k in ("model.num_layers", "moe.num_experts")}
    model, moe = _built(family, counts | {"moe.top_k": 1})
    check_limits(model.num_layers, moe.num_experts)


def _rotated_size(family: Family, theirs: Fields, ours: Fields) -> Fields:
    share = hf_rope.rope_share(theirs, family.rope_share or 1)
    if share == 1:
        return {}
    require(family.rope_share, f"partial_rotary_factor={share!r} is not supported")
    size = ours.get("model.head_dim") or ours["model.d_model"] // ours["model.num_heads"]
    return {"model.rope_dim": int(size * share)}


def _our_fields(family: Family, theirs: Fields) -> Fields:
    _refuse_unsupported(family, theirs)
    _refuse_unsupported(family, hf_rope.rope_table(theirs))
    counts = [theirs[key] for key in _EXPERT_COUNT_KEYS if theirs.get(key) is not None]
    if counts:
        theirs = dict.fromkeys(_EXPERT_COUNT_KEYS, counts[0]) | theirs
    ours: Fields = {field: theirs.get(key.name, key.default) for field, key in family.keys.items()}
    ours |= WITHOUT_NOISE | {"moe.d_model": ours["model.d_model"]}
    ours |= family.fixed
    _check_counts(family, ours)
    ours |= _rotated_size(family, theirs, ours)
    ours |= family.read_settings(theirs, ours)
    return ours | hf_rope.read_rope(theirs, ours["model.max_positions"], family.rope_theta)


def from_transformers(theirs: Fields) -> tuple[Family, ModelConfig, MoEConfig]:
    """The model that a config.json describes. Settings that only affect training are not read."""
    family = FAMILIES[family_name(theirs.get("model_type"))]()
    theirs = text_model(theirs)
    try:
        ours = _our_fields(family, family.prepared(theirs))
    except InputError:
        raise
    except (TypeError, AttributeError, ArithmeticError, ValueError, KeyError) as error:
        raise InputError(f"a setting of RoPE or of the layers has a wrong value: {error}") from None
    if trained := theirs.get(_TRAINED_LENGTH):
        ours["model.trained_length"] = trained
        if ours["model.max_positions"] == trained:  # As in its run, that is no hard limit.
            ours["model.max_positions"] = None
    return family, *_built(family, ours)


def _effective_mixers(model: ModelConfig) -> Fields:
    head_size, kv_heads, theta = model.heads(has_window=False)
    full = dataclasses.replace(
        model.full_attention, head_dim=head_size, num_kv_heads=kv_heads, rope_theta=theta
    )
    latent = model.latent
    if latent.kv_rank:
        latent = dataclasses.replace(latent, value_dim=model.value_size)
    delta = dataclasses.asdict(model.delta) if model.delta.layers else {}
    delta.pop("tiled_heads", None)  # An export reorders the heads.
    return {
        "full_attention": dataclasses.asdict(full),
        "latent": dataclasses.asdict(latent),
        "delta": delta | {"layers": sorted(set(model.delta.layers))},
        "rope_dim": None if model.rope_dim == model.head_size else model.rope_dim,
    }


def _effective_model(model: ModelConfig) -> Fields:
    full = [layer for layer in range(model.num_layers) if model.window(layer) is None]
    slides = len(full) < model.num_layers
    settings = (
        dataclasses.asdict(model)
        | _effective_mixers(model)
        | {
            "num_kv_heads": model.kv_heads,
            "head_dim": model.head_size,
            "attention_scale": model.score_scale,
            "dense_layers": sorted(set(model.dense_layers)),
            "sliding_window": model.sliding_window if slides else None,
            "full_attention_layers": full if slides else [],
            "rope_scaling": hf_rope.effective_scaling(model.rope_scaling),
        }
    )
    for unused in ("dtype", "remat", "max_positions", "trained_length", "end_tokens"):
        del settings[unused]
    if not model.dense_layers:
        del settings["d_dense"]
    return settings


def _effective_routing(moe: MoEConfig) -> Fields:
    is_grouped = moe.top_groups < moe.num_groups
    return {
        "d_expert": moe.d_expert,
        "num_experts": moe.num_experts,
        "top_k": moe.top_k,
        "router": moe.router,
        "router_args": ROUTERS.arguments(moe.router, moe.router_args),
        "scores": moe.scores,
        "normalize_gates": moe.renormalizes,
        "num_groups": moe.num_groups if is_grouped else 1,
        "top_groups": moe.top_groups if is_grouped else 1,
        "group_top_k": moe.scored_per_group if is_grouped else None,
        "selection_bias": moe.has_selection_bias,
        "router_bias": moe.router_bias,
        "routed_scale": moe.routed_scale,
        "branch_norm_eps": moe.branch_norm_eps,
        "num_shared_experts": min(1, moe.num_shared_experts),
        "d_shared": moe.shared_width or None,
        "gate_shared": moe.gate_shared and moe.shared_width > 0,
    }


def effective_settings(model: ModelConfig, moe: MoEConfig) -> Fields:
    """All that decides a model's logits beside its weights, spelled in one way only."""
    form = {"expert": moe.expert, "expert_args": EXPERTS.arguments(moe.expert, moe.expert_args)}
    routing = _effective_routing(moe) if model.moe_layers else {}
    return flatten({"model": _effective_model(model), "moe": form | routing})


def to_transformers(name: str, model: ModelConfig, moe: MoEConfig) -> Fields:
    """The nearest config.json of a family, in spellings that transformers 4 and 5 both read."""
    family = FAMILIES[name]()
    ours = effective_settings(model, moe)
    if "moe.d_shared" not in family.keys:  # Its shared experts are as wide as the others.
        ours["moe.num_shared_experts"] = moe.shared_width // moe.d_expert
    scaling = model.rope_scaling
    positions = model.max_positions or model.trained_length
    if scaling.kind == "dynamic":
        positions = scaling.original_positions
    if positions:
        ours["model.max_positions"] = positions
    theirs: Fields = {
        "architectures": [family.architecture],
        "model_type": family.text_type or name,
    }
    theirs |= {key.name: ours.get(field, key.default) for field, key in family.keys.items()}
    theirs["rope_theta"] = model.rope_theta
    if family.rope_share:
        theirs["partial_rotary_factor"] = model.rotated_size / model.head_size
    if model.trained_length:
        theirs[_TRAINED_LENGTH] = model.trained_length
    if scaling.kind != "none":
        theirs["rope_scaling"] = hf_rope.write_scaling(scaling)
    return theirs | family.write_settings(model, moe)
