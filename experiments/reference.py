"""The large reference run: 24 layers, 32 experts, top-2; 20 billion parameters, 1.7 active.

It needs 32 devices, the `hf` extra and a corpus: --config.data.path=...
"""

from moe_jax import default_config


def get_config():
    config = default_config.get_config()
    config.steps = 100_000
    config.log_every = 50
    config.eval_every = 1000
    config.checkpoint_every = 1000

    config.data.tokenizer = "openai-community/gpt2"
    config.data.validation_fraction = 0.001
    config.data.batch_size = 512
    config.data.seq_len = 2048

    config.model.vocab_size = 50_304  # The tokenizer's 50,257, rounded up to a multiple of 128.
    config.model.d_model = 2048
    config.model.num_layers = 24
    config.model.num_heads = 16
    config.model.num_kv_heads = 4
    config.model.dtype = "bfloat16"
    config.model.remat = True

    config.moe.num_experts = 32
    config.moe.top_k = 2
    config.moe.d_expert = 4096
    config.moe.noise_std = 0.1
    config.moe.noise_decay = 1e-5
    config.moe.balance_weight = 0.01

    config.optimizer.microbatches = 8
    config.optimizer.warmup_fraction = 0.02
    config.optimizer.learning_rate = 3e-4
    config.optimizer.router.learning_rate = 1e-4
    config.optimizer.router.clip_norm = 1.0
    config.optimizer.experts.learning_rate = 3e-5
    config.optimizer.experts.clip_norm = 0.1

    config.mesh.expert = 8
    config.mesh.model = 4
    return config
