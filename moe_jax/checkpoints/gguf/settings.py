"""The model that a GGUF file describes, and the keys that describe a model."""

import re

import numpy as np

from moe_jax.checkpoints import hf_rope
from moe_jax.checkpoints.families import Family
from moe_jax.checkpoints.gguf.architecture import Architecture, Shapes
from moe_jax.checkpoints.hf_config import WITHOUT_NOISE, check_limits, effective_settings
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.data.gguf_tokenizer import end_tokens
from moe_jax.errors import InputError, require
from moe_jax.registry import FAMILIES
from moe_jax.schema import Fields, Value, build_section

_USUAL_CONTEXT = 4096  # For a model that has no limit, since GGUF needs one.
_REQUIRED = ("block_count", "embedding_length", "attention.head_count", "context_length")
_NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
# Widths are taken from the tensors, since converters differ in which keys they write.
_WIDTHS = {
    "model.d_dense": "ffn_down.weight",
    "moe.d_expert": "ffn_down_exps.weight",
    "moe.d_shared": "ffn_down_shexp.weight",
}
BLOCK_NUMBER = re.compile(r"blk\.(\d{1,9})\.")


def _family(name: Value, has_experts: bool) -> tuple[Family, Architecture]:
    families = [kind() for kind in FAMILIES.entries().values() if "gguf" in vars(kind)]
    for family in families:
        if family.gguf and (family.gguf.name, family.has_experts) == (name, has_experts):
            return family, family.gguf
    known = sorted({family.gguf.name for family in families if family.gguf})
    require(name not in known, f"{name} is read only as an MoE model")
    raise InputError(f"unknown architecture {name!r}; those that are read are {', '.join(known)}")


def _plain(value: Value) -> Value:
    """A float32 as the decimal that it was written from."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _from_tensors(shapes: Shapes) -> Fields:
    in_any_block = {BLOCK_NUMBER.sub("", name): shape for name, shape in shapes.items()}
    ours: Fields = {
        "model.tie_embeddings": "output.weight" not in shapes,
        "model.qkv_bias": "attn_q.bias" in in_any_block,
        "model.out_bias": "attn_output.bias" in in_any_block,
    }
    if shape := shapes.get("token_embd.weight"):
        ours["model.vocab_size"] = shape[0]
    return ours | {k: in_any_block[name][-1] for k, name in _WIDTHS.items() if name in in_any_block}


def write_settings(architecture: Architecture, model: ModelConfig, moe: MoEConfig) -> Fields:
    """The keys, without the architecture's name."""
    own = architecture.metadata(effective_settings(model, moe))
    own["context_length"] = model.context or model.trained_length or _USUAL_CONTEXT
    scaling = model.rope_scaling
    if scaling.kind in ("linear", "yarn"):
        own["rope.scaling.type"] = scaling.kind
        own["rope.scaling.factor"] = scaling.factor
    if scaling.kind == "yarn":
        own["rope.scaling.original_context_length"] = scaling.original_positions
        own["rope.scaling.yarn_truncate"] = scaling.truncate
    return own | architecture.write_settings(model, moe)


def _refuse_unread(
    architecture: Architecture, own: Fields, model: ModelConfig, moe: MoEConfig
) -> None:
    written = write_settings(architecture, model, moe)
    expected = _NEUTRAL | {key: written[key] for key in architecture.checked_keys}
    if "moe.top_groups" not in architecture.keys and own.get("expert_group_count", 0) > 1:
        expected["expert_group_used_count"] = own["expert_group_count"]
    for key, value in {**expected, **architecture.neutral}.items():
        found = own.get(key, value)
        require(found == value, f"{architecture.name}.{key}={found} is not supported")


def read_settings(metadata: Fields, shapes: Shapes) -> tuple[Architecture, ModelConfig, MoEConfig]:
    """It leaves out any layers that predict further tokens, which come last."""
    name = metadata.get("general.architecture")
    own = {k.partition(".")[2]: _plain(v) for k, v in metadata.items() if k.startswith(f"{name}.")}
    family, architecture = _family(name, bool(own.get("expert_count")))
    for key in _REQUIRED + (("expert_used_count",) if family.has_experts else ()):
        require(type(own.get(key)) is int, f"{name}.{key} is missing, or is no integer")
    check_limits(own["block_count"], own.get("expert_count", 0))
    own["block_count"] -= own.get("nextn_predict_layers", 0)
    ours = architecture.settings(own) | WITHOUT_NOISE | _from_tensors(shapes)
    ours = {**family.fixed, **architecture.only, **ours, "moe.d_model": own["embedding_length"]}
    if not family.has_experts:
        ours = {k: v for k, v in ours.items() if k not in ("moe.num_experts", "moe.top_k")}
        ours["model.dense_layers"] = tuple(range(own["block_count"]))
    rope = {"rope_parameters": architecture.rope_table(own)}
    ours |= hf_rope.read_rope(rope, own["context_length"], 1e4)
    ours["model.end_tokens"] = end_tokens(metadata)
    ours["model.delta.tiled_heads"] = architecture.tiles_heads
    try:
        ours |= architecture.read_settings(own, shapes)
    except KeyError as error:
        raise InputError(f"it is missing {error}") from None
    model = build_section(ModelConfig, ours, "model.")
    moe = build_section(MoEConfig, ours, "moe.")
    _refuse_unread(architecture, own, model, moe)
    return architecture, model, moe
