"""Between our settings for RoPE and those of a Hugging Face config.json."""

import math

from moe_jax.checkpoints.tables import Key
from moe_jax.config import RopeScaling
from moe_jax.errors import require
from moe_jax.schema import Fields, flatten

_ORIGINAL = "original_max_position_embeddings"
# For each kind of scaling, the fields of ours that only it has.
_KEYS: dict[str, dict[str, Key]] = {
    "linear": {},
    "dynamic": {},
    "yarn": {"fast_turns": Key("beta_fast", 32), "slow_turns": Key("beta_slow", 1)},
    "llama3": {"fast_turns": Key("high_freq_factor"), "slow_turns": Key("low_freq_factor")},
}


def rope_table(theirs: Fields) -> Fields:
    """transformers 4 calls it `rope_scaling`, and transformers 5 `rope_parameters`."""
    return theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}


def yarn_growth(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rope_share(theirs: Fields, default: float) -> float:
    """Of a head that RoPE rotates."""
    shares = (own.get("partial_rotary_factor") for own in (rope_table(theirs), theirs))
    return next((share for share in shares if share is not None), default)


def _yarn_amplitude(rope: Fields, factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_growth(factor, rope["mscale"]) / yarn_growth(factor, rope["mscale_all_dim"])
    return yarn_growth(factor)


def read_rope(theirs: Fields, positions: int, default_theta: float) -> Fields:
    """Our fields for RoPE and the context. `positions` is their `max_position_embeddings`."""
    rope = rope_table(theirs)
    for key, value in rope.items():
        require(not isinstance(value, dict), "rope_parameters by layer type are not supported")
        require(not isinstance(value, float) or math.isfinite(value), f"RoPE's {key} is {value}")
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    require(kind in ("default", *_KEYS), f"rope_type={kind!r} is not supported")
    ours: Fields = {}
    if kind != "default":
        ours = {field: rope.get(key.name) or key.default for field, key in _KEYS[kind].items()}
        ours["kind"] = kind
        ours["factor"] = rope.get("factor")
    if kind == "dynamic":
        ours["original_positions"] = positions
    if kind in ("yarn", "llama3"):
        ours["original_positions"] = theirs.get(_ORIGINAL, rope.get(_ORIGINAL, positions))
    if kind == "yarn":
        ours["factor"] = ours["factor"] or positions / ours["original_positions"]
        ours["truncate"] = rope.get("truncate", True)
        ours["amplitude"] = _yarn_amplitude(rope, ours["factor"])
        positions = max(positions, int(ours["factor"] * ours["original_positions"]))
    return flatten(ours, "model.rope_scaling.") | {
        "model.rope_theta": rope.get("rope_theta", theirs.get("rope_theta", default_theta)),
        "model.max_positions": positions,
    }


def write_scaling(scaling: RopeScaling) -> Fields:
    """Their `rope_scaling`, for any kind but "none"."""
    rope = {key.name: getattr(scaling, field) for field, key in _KEYS[scaling.kind].items()}
    if scaling.kind in ("yarn", "llama3"):
        rope[_ORIGINAL] = scaling.original_positions
    if scaling.kind == "yarn":
        rope["truncate"] = scaling.truncate
        rope["attention_factor"] = scaling.amplitude
    return rope | {"rope_type": scaling.kind, "factor": scaling.factor}


def effective_scaling(scaling: RopeScaling) -> Fields:
    """Only the fields that this kind of scaling reads."""
    fields = ["kind", "amplitude", *_KEYS.get(scaling.kind, ())]
    if scaling.kind != "none":
        fields.append("factor")
    if scaling.kind not in ("none", "linear"):
        fields.append("original_positions")
    if scaling.kind == "yarn":
        fields.append("truncate")
    return {name: getattr(scaling, name) for name in fields}
