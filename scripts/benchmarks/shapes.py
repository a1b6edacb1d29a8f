"""The published sizes of four models, as far as they differ from transformers' defaults."""

YARN = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
PUBLISHED = {
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248320,
        "num_hidden_layers": 40,
    },
    "Gemma 4 26B-A4B": {
        **{"model_type": "gemma4_text", "vocab_size": 262144, "num_hidden_layers": 30},
        **{"hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0},
        **{"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2},
        **{"attention_k_eq_v": True, "sliding_window": 1024, "final_logit_softcapping": 30.0},
        **{"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8},
        "moe_intermediate_size": 704,
    },
    "gpt-oss-20b": {
        **{"model_type": "gpt_oss", "vocab_size": 201088, "num_hidden_layers": 24},
        "num_local_experts": 32,
    },
    "DeepSeek-V2-Lite": {
        **{"model_type": "deepseek_v2", "vocab_size": 102400, "num_hidden_layers": 27},
        **{"hidden_size": 2048, "intermediate_size": 10944, "first_k_dense_replace": 1},
        **{"num_attention_heads": 16, "q_lora_rank": None, "moe_intermediate_size": 1408},
        **{"num_experts_per_tok": 6, "max_position_embeddings": 163840},
        "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
}


def with_layers(name, layers):
    """The vocabulary shrinks too, so that the head keeps its share of the work."""
    values = PUBLISHED[name]
    vocabulary = values["vocab_size"] * layers // values["num_hidden_layers"]
    return values | {"num_hidden_layers": layers, "vocab_size": vocabulary // 64 * 64}
