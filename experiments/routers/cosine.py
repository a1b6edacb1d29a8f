"""A router that compares directions and ignores lengths (Chi et al., arXiv:2204.09179)."""

import jax.numpy as jnp

import moe_jax


def unit(x, axis):
    return x / jnp.sqrt(jnp.sum(x**2, axis, keepdims=True) + 1e-12)


@moe_jax.register_router("cosine")
class Cosine(moe_jax.Router):
    def __init__(self, config, *, rngs, scale=8.0):
        super().__init__(config, rngs=rngs)
        self.scale = scale

    def logits(self, x):
        return self.scale * unit(x, -1) @ unit(self.weight[...], 0)
