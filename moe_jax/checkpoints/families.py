"""The families of Hugging Face checkpoints, each as a table of config values and tensor names.

Defaults are those that transformers 5 takes for a key that a config.json leaves out.
"""

from typing import Any, NamedTuple

Layout = tuple[str, str, str]  # Names of gate, up and down. Fused gate and up share theirs.


class Family(NamedTuple):
    architecture: str
    fields: dict[str, tuple[str, Any]]  # Our field: their key, and its default.
    fixed: dict[str, Any]  # Our fields that have one value in the whole family.
    rules: dict[str, Any]  # Their keys that no single field stands for, with defaults.
    ffn: tuple[str, ...] = ("mlp",)  # Here and below, the first name is the one that is exported.
    routers: tuple[str, ...] = ("gate.weight",)
    layouts: tuple[Layout, ...] = ()


def _sizes(*defaults: Any) -> dict[str, tuple[str, Any]]:
    keys = {
        "model.vocab_size": "vocab_size",
        "model.d_model": "hidden_size",
        "model.num_layers": "num_hidden_layers",
        "model.num_heads": "num_attention_heads",
        "model.num_kv_heads": "num_key_value_heads",
        "model.max_positions": "max_position_embeddings",
        "model.norm_eps": "rms_norm_eps",
    }
    fields = {ours: (key, value) for (ours, key), value in zip(keys.items(), defaults, strict=True)}
    optional = {"model.head_dim": ("head_dim", None)}
    return fields | optional | {"model.tie_embeddings": ("tie_word_embeddings", False)}


def _experts(width: tuple[str, int], count: tuple[str, int], top_k: int) -> dict[str, Any]:
    return {
        "moe.d_expert": width,
        "moe.num_experts": count,
        "moe.top_k": ("num_experts_per_tok", top_k),
    }


_BIASES = dict.fromkeys(("model.qkv_bias", "model.out_bias"), ("attention_bias", False))
_NORM_TOP_K = {"moe.normalize_gates": ("norm_topk_prob", False)}
_QWEN_RULES = {
    "rope_theta": 1e4,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "use_sliding_window": False,
    "sliding_window": 4096,
}

_FUSED = "experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"
_ONE_BY_ONE = (
    "experts.{}.gate_proj.weight",
    "experts.{}.up_proj.weight",
    "experts.{}.down_proj.weight",
)

FAMILIES = {
    "mixtral": Family(
        "MixtralForCausalLM",
        _sizes(32000, 4096, 32, 32, 8, 131072, 1e-5)
        | _experts(("intermediate_size", 14336), ("num_local_experts", 8), 2)
        | {"model.sliding_window": ("sliding_window", None)},
        {"moe.normalize_gates": True},
        {"rope_theta": 1e6},
        ffn=("block_sparse_moe", "mlp"),
        layouts=(("experts.{}.w1.weight", "experts.{}.w3.weight", "experts.{}.w2.weight"), _FUSED),
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        _sizes(32000, 4096, 32, 32, None, 2048, 1e-6)
        | _experts(("intermediate_size", 11008), ("num_local_experts", 8), 2)
        | _BIASES
        | {
            "model.attention_scale": ("attention_multiplier", 1.0),
            "model.embedding_scale": ("embedding_multiplier", 1.0),
            "model.residual_scale": ("residual_multiplier", 1.0),
            "model.logit_divisor": ("logits_scaling", 1.0),
        },
        {"moe.normalize_gates": True},
        {"rope_theta": 1e4},
        ffn=("block_sparse_moe",),
        routers=("router.layer.weight", "router.weight"),
        layouts=(("input_linear.weight", "input_linear.weight", "output_linear.weight"), _FUSED),
    ),
    "olmoe": Family(
        "OlmoeForCausalLM",
        # Its norms of queries and keys allow no other head size than the usual one.
        {
            k: v
            for k, v in _sizes(50304, 2048, 16, 16, None, 4096, 1e-5).items()
            if k != "model.head_dim"
        }
        | _experts(("intermediate_size", 2048), ("num_experts", 64), 8)
        | _BIASES
        | _NORM_TOP_K
        | {"model.clip_qkv": ("clip_qkv", None)},
        {"model.qk_norm": "all_heads"},
        {"rope_theta": 1e4},
        layouts=(_ONE_BY_ONE, _FUSED),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _sizes(151936, 2048, 24, 32, 4, 32768, 1e-6)
        | _experts(("moe_intermediate_size", 768), ("num_experts", 128), 8)
        | _BIASES
        | _NORM_TOP_K
        | {"model.d_dense": ("intermediate_size", 6144)},
        {"model.qk_norm": "head"},
        _QWEN_RULES,
        layouts=(_ONE_BY_ONE, _FUSED),
    ),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        _sizes(151936, 2048, 24, 16, 16, 32768, 1e-6)
        | _experts(("moe_intermediate_size", 1408), ("num_experts", 60), 4)
        | _NORM_TOP_K
        | {
            "model.d_dense": ("intermediate_size", 5632),
            "model.qkv_bias": ("qkv_bias", True),
            "moe.d_shared": ("shared_expert_intermediate_size", 5632),
        },
        {"moe.num_shared_experts": 1, "moe.gate_shared": True},
        _QWEN_RULES | {"max_window_layers": 28, "layer_types": None},
        layouts=(_ONE_BY_ONE, _FUSED),
    ),
    # Dense, to upcycle from.
    "llama": Family(
        "LlamaForCausalLM",
        _sizes(32000, 4096, 32, 32, None, 2048, 1e-6)
        | _BIASES
        | {"model.d_dense": ("intermediate_size", 11008)},
        {},
        {"rope_theta": 1e4},
    ),
    "mistral": Family(
        "MistralForCausalLM",
        _sizes(32000, 4096, 32, 32, 8, 131072, 1e-6)
        | {
            "model.d_dense": ("intermediate_size", 14336),
            "model.sliding_window": ("sliding_window", 4096),
        },
        {},
        {"rope_theta": 1e4},
    ),
}

_MODEL_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "norm.scale": "model.norm.weight",
    "head": "lm_head.weight",
}
_BLOCK_TENSORS = {
    "attention_norm.scale": "input_layernorm.weight",
    "ffn_norm.scale": "post_attention_layernorm.weight",
    "attention.queries": "self_attn.q_proj.weight",
    "attention.keys": "self_attn.k_proj.weight",
    "attention.values": "self_attn.v_proj.weight",
    "attention.out": "self_attn.o_proj.weight",
    "attention.query_bias": "self_attn.q_proj.bias",
    "attention.key_bias": "self_attn.k_proj.bias",
    "attention.value_bias": "self_attn.v_proj.bias",
    "attention.out_bias": "self_attn.o_proj.bias",
    "attention.query_norm.scale": "self_attn.q_norm.weight",
    "attention.key_norm.scale": "self_attn.k_norm.weight",
    "ffn.gate": "mlp.gate_proj.weight",
    "ffn.up": "mlp.up_proj.weight",
    "ffn.down": "mlp.down_proj.weight",
    "ffn.shared.gate": "mlp.shared_expert.gate_proj.weight",
    "ffn.shared.up": "mlp.shared_expert.up_proj.weight",
    "ffn.shared.down": "mlp.shared_expert.down_proj.weight",
    "ffn.shared_gate": "mlp.shared_expert_gate.weight",
}


def tensor_names(family: Family, parameter: str) -> list[str]:
    """What a parameter, such as blocks.0.ffn.experts.up, may be called. {} stands for an expert."""
    if parameter in _MODEL_TENSORS:
        return [_MODEL_TENSORS[parameter]]
    _, layer, within = parameter.split(".", 2)
    if within in _BLOCK_TENSORS:
        return [f"model.layers.{layer}.{_BLOCK_TENSORS[within]}"]
    names = family.routers
    if within != "ffn.router.weight":
        which = ("gate", "up", "down").index(within.removeprefix("ffn.experts."))
        names = tuple(layout[which] for layout in family.layouts)
    return [f"model.layers.{layer}.{ffn}.{name}" for ffn in family.ffn for name in names]
