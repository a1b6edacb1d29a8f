"""Expert choice (Zhou et al., arXiv:2202.09368): each expert picks its tokens from a sequence.

Whether a token is picked depends on the tokens after it, so the training loss is not causal, and is
logged as `non_causal_loss`. Outside of training, each token picks its own best experts instead.
`moe.top_k` is the most experts that one token can get, so set it well above `per_token`.
"""

import jax
import jax.numpy as jnp

import moe_jax


def rank(scores, axis):
    """0 for the highest score along the axis, 1 for the next, and so on."""
    return jnp.argsort(jnp.argsort(-scores, axis), axis)


@moe_jax.register_router("expert_choice")
class ExpertChoice(moe_jax.Router):
    def __init__(self, config, *, rngs, per_token=2):
        super().__init__(config, rngs=rngs)
        self.per_token = per_token

    def choose(self, logits, mask, training):
        scores = jax.nn.softmax(logits)  # [..., S, E]
        if not training:
            return jnp.where(rank(scores, -1) < self.per_token, scores, 0)
        real_tokens = mask.sum(-1)[..., None, None]
        capacity = real_tokens * self.per_token / self.config.num_experts
        offers = jnp.where(mask[..., None], scores, -1)  # Padding comes last.
        return jnp.where(rank(offers, -2) < capacity, scores, 0)
