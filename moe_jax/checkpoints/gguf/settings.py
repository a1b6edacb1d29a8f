"""The model that a GGUF file describes, as llama.cpp would compute it."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from moe_jax.checkpoints import hf_rope
from moe_jax.checkpoints.families import Family
from moe_jax.checkpoints.gguf.architecture import ROPE_FACTORS, Architecture, tensor_name
from moe_jax.checkpoints.hf_config import WITHOUT_NOISE, check_limits
from moe_jax.checkpoints.sources import TensorSource
from moe_jax.config import ModelConfig, MoEConfig, RopeScaling
from moe_jax.data.gguf_tokenizer import end_tokens
from moe_jax.errors import InputError, require
from moe_jax.model.mixers.rope import Rope
from moe_jax.registry import FAMILIES
from moe_jax.schema import Fields, Value, build_section

_REQUIRED = ("block_count", "embedding_length", "attention.head_count", "context_length")
_NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
# The keys under `rope.scaling`, as a Hugging Face config has them.
_ROPE_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}
# Widths are taken from the tensors, since converters differ in which keys they write.
_WIDTHS = {
    "model.vocab_size": "embedding",
    "model.d_dense": "blocks.0.ffn.down",
    "moe.d_expert": "blocks.0.ffn.experts.down",
    "moe.d_shared": "blocks.0.ffn.shared.down",
}


def _family(name: Value, has_experts: bool) -> tuple[Family, Architecture]:
    families = [kind() for kind in FAMILIES.entries().values() if "gguf" in vars(kind)]
    for family in families:
        if family.gguf and (family.gguf.name, family.has_experts) == (name, has_experts):
            return family, family.gguf
    known = sorted({family.gguf.name for family in families if family.gguf})
    raise InputError(f"unknown architecture {name!r}; those that are read are {', '.join(known)}")


def _plain(value: Value) -> Value:
    """A float32 as the decimal that it was written from."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _rope(own: Fields) -> Fields:
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1
    rope: Fields = {"rope_theta": own.get("rope.freq_base", 1e4)}
    if kind != "none" and (kind != "linear" or factor != 1):
        rope |= {"rope_type": kind, "factor": factor}
        keys = {f"rope.scaling.{key}": theirs for key, theirs in _ROPE_KEYS.items()}
        rope |= {theirs: own[key] for key, theirs in keys.items() if key in own}
    return hf_rope.read_rope({"rope_parameters": rope}, own["context_length"], 1e4)


def _from_tensors(tensors: Mapping[str, TensorSource]) -> Fields:
    ours: Fields = {
        "model.tie_embeddings": tensor_name("head") not in tensors,
        "model.qkv_bias": tensor_name("blocks.0.mixer.query_bias") in tensors,
        "model.out_bias": tensor_name("blocks.0.mixer.out_bias") in tensors,
    }
    for field, parameter in _WIDTHS.items():
        if tensor := tensors.get(tensor_name(parameter)):
            ours[field] = tensor.shape[0 if parameter == "embedding" else -1]
    return ours


def with_rope_factors(model: ModelConfig, factors: np.ndarray) -> ModelConfig:
    """A file has only what Llama 3's scaling makes of each frequency, and not its settings."""
    plain = Rope(model.head_size, model.rope_theta, model.rope_scaling).frequencies()

    def factors_of(scaling: RopeScaling) -> np.ndarray:
        return plain / Rope(model.head_size, model.rope_theta, scaling).frequencies()

    # Its releases differ only in their factor. The lowest frequency shows the most of that.
    doubled = RopeScaling(kind="llama3", factor=2, original_positions=8192, fast_turns=4)
    with np.errstate(all="ignore"):
        share = 2 * (1 - 1 / factors_of(doubled)[-1])
        factor = 1 / (1 - (1 - 1 / factors.ravel()[-1]) / share)
    scaling = dataclasses.replace(
        doubled, factor=round(float(factor), 3) if 1 <= factor < 1e6 else 1
    )
    is_llama3 = factors.shape == plain.shape and np.allclose(factors_of(scaling), factors, 1e-4)
    require(is_llama3, f"its {ROPE_FACTORS} are not those of Llama 3")
    return dataclasses.replace(model, rope_scaling=scaling)


def read_settings(
    metadata: Fields, tensors: Mapping[str, TensorSource]
) -> tuple[Architecture, ModelConfig, MoEConfig]:
    name = metadata.get("general.architecture")
    own = {k.partition(".")[2]: _plain(v) for k, v in metadata.items() if k.startswith(f"{name}.")}
    family, architecture = _family(name, bool(own.get("expert_count")))
    for key in _REQUIRED + (("expert_used_count",) if family.has_experts else ()):
        require(type(own.get(key)) is int, f"{name}.{key} is missing, or is no integer")
    ours = architecture.settings(own) | WITHOUT_NOISE | _from_tensors(tensors)
    ours = {**family.fixed, **architecture.only, **ours, "moe.d_model": own["embedding_length"]}
    check_limits(own["block_count"], own.get("expert_count", 0))
    if not family.has_experts:
        ours = {
            field: value
            for field, value in ours.items()
            if field not in ("moe.num_experts", "moe.top_k")
        }
        ours["model.dense_layers"] = tuple(range(own["block_count"]))
    ours |= _rope(own) | {"model.end_tokens": end_tokens(metadata)}
    model = build_section(ModelConfig, ours, "model.")
    head_sizes = dict.fromkeys(("attention.value_length", "rope.dimension_count"), model.head_size)
    groups = own.get("expert_group_count", 0)
    all_groups = {"expert_group_used_count": groups} if groups > 1 else {}
    for key, value in (_NEUTRAL | head_sizes | all_groups).items():
        require(own.get(key, value) == value, f"{name}.{key}={own.get(key)} is not supported")
    return architecture, model, build_section(MoEConfig, ours, "moe.")
