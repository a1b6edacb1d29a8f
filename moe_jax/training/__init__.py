"""Training: the optimizer, one step, validation, logs and the loop that joins them."""

from moe_jax.training.loop import Result, train

__all__ = ["Result", "train"]
