"""The model that the sweeps share, of 0.9 million parameters."""

from moe_jax import default_config

STEPS = 800


def get_config():
    config = default_config.get_config()
    config.steps = config.eval_every = config.checkpoint_every = STEPS
    config.eval_batches = 100
    config.data.seq_len = 64
    config.model.d_model = 64
    config.model.num_layers = 2
    config.moe.d_expert = 64
    config.moe.noise_decay = 3 / STEPS
    config.optimizer.learning_rate = 8e-3
    return config
