"""A 32-expert top-2 model that learns Python's standard library in about a minute on two cores."""

from moe_jax import default_config


def get_config():
    config = default_config.get_config()
    config.steps = 1000
    config.moe.noise_decay = 3 / config.steps  # The noise ends at a twentieth of its start.
    return config
