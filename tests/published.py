"""Tiny random checkpoints of each family that transformers writes, and its logits for them."""

import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(2, 50, (2, 21))
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2}
QWEN = EXPERTS | {"moe_intermediate_size": 8}
OWN_SIZES = {
    "granitemoe": {"num_local_experts": 12},
    "mixtral": EXPERTS | {"head_dim": 8},
    "olmoe": EXPERTS,
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 24},
    "qwen3_moe": QWEN,
}
OLDER_FAMILIES = list(OWN_SIZES)

TWO = {"num_hidden_layers": 2}
HYBRID = (
    OWN_SIZES["qwen2_moe"]
    | TWO
    | {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
)
SLIDING = TWO | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
DEEPSEEK = TWO | {"n_routed_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LATENT = DEEPSEEK | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 12,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 16,
}
OWN_SIZES |= {
    "qwen3_5_moe": HYBRID,
    "qwen3_next": HYBRID,
    "gemma4": SLIDING
    | {
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "num_experts": 12,
        "top_k_experts": 2,
        "moe_intermediate_size": 8,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 3.0,
    },
    "gpt_oss": SLIDING | {"num_local_experts": 12, "num_experts_per_tok": 2, "head_dim": 8},
    "deepseek_v2": LATENT | {"q_lora_rank": None, "first_k_dense_replace": 1},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1, "n_group": 3, "topk_group": 2},
    "glm4_moe": DEEPSEEK | {"head_dim": 12, "attention_bias": True},
    "glm4_moe_lite": LATENT,
    "ernie4_5_moe": TWO | {"moe_num_experts": 12, "moe_k": 2, "moe_intermediate_size": 8},
}
MOE_FAMILIES = list(OWN_SIZES)


def text_type(family):
    return f"{family}_text" if family in ("qwen3_5_moe", "gemma4") else family


def randomise(peer):
    """Norms, biases, sinks and saved buffers too, so that each one matters."""
    torch.manual_seed(0)
    for name, weight in peer.state_dict().items():
        centre = 0 if "e_score" in name or "A_log" in name else 1
        weight.normal_(*((centre, 0.3) if weight.ndim == 1 else (0, weight.shape[-1] ** -0.5)))
    return peer


def config_of(family, changes=None):
    values = SIZES | OWN_SIZES.get(family, {}) | (changes or {})
    return transformers.AutoConfig.for_model(text_type(family), **json.loads(json.dumps(values)))


def write(folder, family, changes=None, **options):
    peer = transformers.AutoModelForCausalLM.from_config(config_of(family, changes))
    randomise(peer).save_pretrained(folder, **options)
    return folder


def their_model(folder):
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return peer


def their_logits(folder):
    return their_model(folder)(torch.tensor(TOKENS)).logits.detach()


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
