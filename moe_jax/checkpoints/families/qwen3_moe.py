"""Qwen3's MoE models (Yang et al., arXiv:2505.09388)."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Family, Key
from moe_jax.checkpoints.gguf.architecture import Architecture
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.registry import register_family
from moe_jax.schema import Fields


class _Qwen3MoEInLlamaCpp(Architecture):
    name = "qwen3moe"
    only: Mapping[str, object] = {"moe.normalize_gates": True, "model.qkv_bias": False}


def dense_layers(theirs: Fields, num_layers: int) -> list[int]:
    listed = theirs.get("mlp_only_layers") or ()
    step = theirs.get("decoder_sparse_step", 1)
    return [layer for layer in range(num_layers) if layer in listed or (layer + 1) % step]


@register_family("qwen3_moe")
class Qwen3MoE(Family):
    architecture = "Qwen3MoeForCausalLM"
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=151936, width=2048, layers=24, heads=32, kv_heads=4, context=32768, eps=1e-6
        ),
        **family.HEAD_DIM_KEY,
        **family.ATTENTION_BIAS_KEYS,
        "model.d_dense": Key("intermediate_size", 6144),
        "moe.d_expert": Key("moe_intermediate_size", 768),
        "moe.num_experts": Key("num_experts", 128),
        "moe.top_k": Key("num_experts_per_tok", 8),
        "moe.normalize_gates": Key("norm_topk_prob", False),
    }
    fixed: Mapping[str, object] = {"model.qk_norm": "head"}
    gguf: Architecture | None = _Qwen3MoEInLlamaCpp()
    tensors = family.any_of(family.DECODER_TENSORS, family.MLP_EXPERT_TENSORS)

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
        return {
            "model.dense_layers": dense_layers(theirs, ours["model.num_layers"]),
            "model.sliding_window": window,
        }

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        slides = any(map(model.window, range(model.num_layers)))
        return {
            "mlp_only_layers": sorted(set(model.dense_layers)),
            "use_sliding_window": slides,
            "sliding_window": model.sliding_window if slides else None,
        }
