"""Noise decay × top-k × λ on 0.4 billion parameters: 216 cells of one GPU each.

It needs the `hf` extra and a corpus of a billion tokens or more: --config.data.path=...
"""

from moe_jax import default_config

STEPS = 20_000


def get_config():
    config = default_config.get_config()
    config.steps = STEPS
    config.log_every = 50
    config.eval_every = config.checkpoint_every = 2000
    config.keep_checkpoints = 1

    config.data.tokenizer = "openai-community/gpt2"
    config.data.validation_fraction = 0.002
    config.data.batch_size = 32
    config.data.seq_len = 1024

    config.model.d_model = 512
    config.model.num_layers = 8
    config.model.num_heads = 8
    config.model.dtype = "bfloat16"
    config.moe.d_expert = 1024

    config.optimizer.learning_rate = 1e-3
    config.optimizer.warmup_fraction = 0.02
    return config


def get_sweep():
    decays = {"constant noise": 0, "slow decay": 3, "fast decay": 15}
    noise = {name: {"moe.noise_decay": decay / STEPS} for name, decay in decays.items()}
    return {
        "noise": {"no noise": {"moe.noise_std": 0.0}} | noise,
        "moe.top_k": [1, 2, 4],
        "moe.balance_weight": [0, 0.001, 0.01, 0.02, 0.03, 0.1],
        "seed": [0, 1, 2],
    }
