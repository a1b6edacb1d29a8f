"""The quick start's job with Muon, in 400 steps instead of 1,000."""

from moe_jax import default_config


def get_config():
    config = default_config.get_config()
    config.steps = 400
    config.model.qk_norm = "head"
    config.moe.d_expert = 64  # Muon's work grows with the square of this.
    config.moe.noise_std = 0.0
    config.optimizer.method = "muon"
    config.optimizer.muon_steps = 3
    config.optimizer.muon_momentum = 0.7  # So short a run needs a short memory.
    config.optimizer.learning_rate = 0.016
    config.optimizer.decay = "linear"
    config.optimizer.decay_fraction = 0.7
    config.optimizer.final_rate_fraction = 0.0
    return config
