"""The quick start with DeepSeek-V3's routing: fine experts in groups, sigmoid scores, a shared
expert, a dense first layer, and a selection bias that does nearly all of the balancing."""

from moe_jax import default_config


def get_config():
    config = default_config.get_config()
    config.model.dense_layers = (0,)
    config.moe.d_expert = 64
    config.moe.top_k = 4
    config.moe.num_shared_experts = 1
    config.moe.scores = "sigmoid"
    config.moe.num_groups = 4
    config.moe.top_groups = 2
    config.moe.noise_std = 0.0
    config.moe.bias_rate = 0.002
    config.moe.balance_loss = "switch_sequence"
    config.moe.balance_weight = 1e-4
    return config
