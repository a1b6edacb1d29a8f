"""Between our settings and a Hugging Face config.json, as transformers 4 or 5 writes it."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

from moe_jax.checkpoints.families import FAMILIES, Family
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import InputError, require
from moe_jax.files import read_json
from moe_jax.schema import build_section, flatten

MAX_LAYERS, MAX_EXPERTS = 1024, 65536
GENERATION_FILE = "generation_config.json"
_TRAINED_LENGTH = "moe_jax_trained_length"  # transformers keeps a key that it does not know.

# Keys that would change transformers' output, with the values that published checkpoints have.
_ONLY: dict[str, tuple] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
}
# For each kind, our fields and their keys, with defaults.
_ROPE_KEYS: dict[str, dict[str, tuple[str, Any]]] = {
    "linear": {},
    "dynamic": {},
    "yarn": {"fast_turns": ("beta_fast", 32), "slow_turns": ("beta_slow", 1)},
    "llama3": {"fast_turns": ("high_freq_factor", None), "slow_turns": ("low_freq_factor", None)},
}


def read_generation_settings(folder: Path) -> dict[str, Any]:
    file = folder / GENERATION_FILE
    return read_json(file) if file.exists() else {}


def _refuse_unused(values: dict[str, Any]) -> None:
    for key, allowed in _ONLY.items():
        require(values.get(key) in (None, *allowed), f"{key}={values.get(key)!r} is not supported")


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    both = rope.get("mscale") and rope.get("mscale_all_dim")
    return growth(rope["mscale"]) / growth(rope["mscale_all_dim"]) if both else growth(1)


def _read_rope(theirs: dict[str, Any], positions: int) -> dict[str, Any]:
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    _refuse_unused(rope)
    require(
        not any(isinstance(value, dict) for value in rope.values()),
        "rope_parameters by layer type are not supported",
    )
    for key, value in rope.items():
        require(not isinstance(value, float) or math.isfinite(value), f"RoPE's {key} is {value}")
    kind = rope.get("rope_type", rope.get("type", "default"))
    require(kind in ("default", *_ROPE_KEYS), f"rope_type={kind!r} is not supported")
    ours: dict[str, Any] = {}
    if kind != "default":
        ours = {name: rope.get(key) or default for name, (key, default) in _ROPE_KEYS[kind].items()}
        ours |= {"kind": kind, "factor": rope.get("factor")}
    if kind == "dynamic":
        ours["original_positions"] = positions
    if kind in ("yarn", "llama3"):
        key = "original_max_position_embeddings"
        ours["original_positions"] = theirs.get(key, rope.get(key, positions))
    if kind == "yarn":
        ours["factor"] = ours["factor"] or positions / ours["original_positions"]
        ours |= {
            "truncate": rope.get("truncate", True),
            "amplitude": _yarn_amplitude(rope, ours["factor"]),
        }
        positions = max(positions, int(ours["factor"] * ours["original_positions"]))
    return flatten(ours, "model.rope_scaling.") | {
        "model.rope_theta": rope.get("rope_theta", theirs["rope_theta"]),
        "model.max_positions": positions,
    }


def _read_layers(family: Family, theirs: dict[str, Any], count: int) -> dict[str, Any]:
    """Which layers are dense, and which have a sliding window."""
    layers = range(count)
    ours: dict[str, Any] = {}
    if not family.layouts:
        return {"model.dense_layers": list(layers)}
    if "mlp_only_layers" in family.rules:
        listed, step = theirs["mlp_only_layers"] or (), theirs["decoder_sparse_step"]
        ours["model.dense_layers"] = [i for i in layers if i in listed or (i + 1) % step]
        window = theirs["sliding_window"] if theirs["use_sliding_window"] else None
        ours["model.sliding_window"] = window
    if "layer_types" in family.rules and theirs["layer_types"] is None:
        full = [i for i in layers if i % 2 or i >= theirs["max_window_layers"]]
        ours["model.full_attention_layers"] = full if window else []
    elif "layer_types" in family.rules:
        kinds = theirs["layer_types"]
        known = {"full_attention", "sliding_attention"} if window else {"full_attention"}
        require(
            len(kinds) == count and set(kinds) <= known,
            f"layer_types must be one of {', '.join(sorted(known))} for each layer",
        )
        ours["model.full_attention_layers"] = [
            i for i in layers if window and kinds[i] == "full_attention"
        ]
    return ours


def _built(family: Family, ours: dict[str, Any]) -> tuple[ModelConfig, MoEConfig]:
    try:
        return build_section(ModelConfig, ours, "model."), build_section(MoEConfig, ours, "moe.")
    except InputError as error:  # In the checkpoint's own words.
        keys = {field: key for field, (key, _) in family.fields.items()}
        raise InputError(re.sub(r"[\w.]+", lambda m: keys.get(m[0], m[0]), str(error))) from None


def from_transformers(values: dict[str, Any]) -> tuple[Family, ModelConfig, MoEConfig]:
    """The model that a config.json describes. Settings that only affect training are not read."""
    name = values.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise InputError(f"unknown model_type {name!r}; the families are {', '.join(FAMILIES)}")
    require(
        not values.get("quantization_config"),
        "the checkpoint is quantised (quantization_config); use the unquantised one",
    )
    _refuse_unused(values)
    family = FAMILIES[name]
    count = values.get("num_local_experts", values.get("num_experts"))  # Two names for one key.
    either = {} if count is None else dict.fromkeys(("num_local_experts", "num_experts"), count)
    theirs = family.rules | either | values
    ours = {field: theirs.get(key, default) for field, (key, default) in family.fields.items()}
    ours |= family.fixed | {
        "moe.noise_std": 0.0,
        "moe.learn_noise": False,
        "moe.d_model": ours["model.d_model"],
    }
    model, moe = _built(family, ours)
    require(
        model.num_layers <= MAX_LAYERS and moe.num_experts <= MAX_EXPERTS,
        f"the limits are {MAX_LAYERS:,} layers and {MAX_EXPERTS:,} experts",
    )
    try:
        ours |= _read_layers(family, theirs, model.num_layers)
        ours |= _read_rope(theirs, ours["model.max_positions"])
    except InputError:
        raise
    except (TypeError, AttributeError, ArithmeticError, ValueError) as error:
        raise InputError(f"a setting of RoPE or of the layers has a wrong value: {error}") from None
    if trained := values.get(_TRAINED_LENGTH):
        ours["model.trained_length"] = trained
        if ours["model.max_positions"] == trained:  # As in its run, that is no hard limit.
            ours["model.max_positions"] = None
    return family, *_built(family, ours)


def effective_settings(model: ModelConfig, moe: MoEConfig) -> dict[str, Any]:
    """All that decides a model's logits beside its weights, spelled in one way only."""
    layers, dense = range(model.num_layers), sorted(set(model.dense_layers))
    full = [i for i in layers if model.window(i) is None]
    slides = len(full) < len(layers)
    scaling = model.rope_scaling
    fields = ["kind", "amplitude"] + ["factor"] * (scaling.kind != "none")
    fields += ["original_positions"] * (scaling.kind not in ("none", "linear"))
    fields += [*_ROPE_KEYS.get(scaling.kind, ()), *["truncate"] * (scaling.kind == "yarn")]
    settings = dataclasses.asdict(model) | {
        "num_kv_heads": model.kv_heads,
        "head_dim": model.head_size,
        "attention_scale": model.score_scale,
        "dense_layers": dense,
        "sliding_window": model.sliding_window if slides else None,
        "full_attention_layers": full if slides else [],
        "rope_scaling": {name: getattr(scaling, name) for name in fields},
    }
    for unused in ("dtype", "remat", "max_positions", "trained_length", "end_tokens"):
        del settings[unused]
    if not dense:
        del settings["d_dense"]
    if not model.moe_layers:
        return flatten(settings, "model.")
    routing = {
        name: getattr(moe, name)
        for name in ("d_expert", "num_experts", "top_k", "router", "scores")
    }
    is_grouped = moe.top_groups < moe.num_groups
    routing |= {
        "normalize_gates": moe.renormalizes,
        "num_groups": moe.num_groups if is_grouped else 1,
        "top_groups": moe.top_groups if is_grouped else 1,
        "group_top_k": moe.scored_per_group if is_grouped else None,
        "bias_rate": moe.bias_rate,
        "num_shared_experts": min(1, moe.num_shared_experts),
        "d_shared": moe.shared_width or None,
        "gate_shared": moe.gate_shared and moe.shared_width > 0,
    }
    return flatten({"model": settings, "moe": routing})


def to_transformers(name: str, model: ModelConfig, moe: MoEConfig) -> dict[str, Any]:
    """The nearest config.json of a family, in spellings that transformers 4 and 5 both read."""
    family, ours, scaling = FAMILIES[name], effective_settings(model, moe), model.rope_scaling
    positions = model.max_positions or model.trained_length
    if scaling.kind == "dynamic":
        positions = scaling.original_positions
    ours |= {"model.max_positions": positions} if positions else {}
    theirs: dict[str, Any] = {"architectures": [family.architecture], "model_type": name}
    theirs |= {key: ours.get(field, default) for field, (key, default) in family.fields.items()}
    theirs["rope_theta"] = model.rope_theta
    if model.trained_length:
        theirs[_TRAINED_LENGTH] = model.trained_length
    if scaling.kind != "none":
        rope = {
            key: getattr(scaling, field) for field, (key, _) in _ROPE_KEYS[scaling.kind].items()
        }
        if rope:
            rope["original_max_position_embeddings"] = scaling.original_positions
        if scaling.kind == "yarn":
            rope |= {"truncate": scaling.truncate, "attention_factor": scaling.amplitude}
        theirs["rope_scaling"] = rope | {"rope_type": scaling.kind, "factor": scaling.factor}
    if "mlp_only_layers" in family.rules:
        window = ours["model.sliding_window"]
        theirs["mlp_only_layers"] = ours["model.dense_layers"]
        theirs |= {"use_sliding_window": window is not None, "sliding_window": window}
    if "layer_types" in family.rules:
        kinds = ("sliding" if model.window(i) else "full" for i in range(model.num_layers))
        theirs["layer_types"] = [f"{kind}_attention" for kind in kinds]
    return theirs
