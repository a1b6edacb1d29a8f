"""ReLU routing (Wang et al., arXiv:2412.14711): a token gets every expert with a positive logit.

An L1 penalty on the gates keeps the mean number of experts near `target`. The paper adapts that
penalty's weight from step to step; here it is proportional to the excess. `moe.top_k` is the most
experts that one token can get, so set it well above the target.
"""

import jax

import moe_jax


@moe_jax.register_router("relu")
class ReLU(moe_jax.Router):
    def __init__(self, config, *, rngs, target=2.0, penalty=1.0):
        super().__init__(config, rngs=rngs)
        self.target = target
        self.penalty = penalty

    def choose(self, logits, mask, training):
        return jax.nn.relu(logits)

    def experts_wanted(self, decision):
        return decision.mean((decision.logits > 0).sum(-1))

    def losses(self, decision):
        excess = jax.nn.relu(self.experts_wanted(decision) - self.target)
        mean_gate = decision.mean(jax.nn.relu(decision.logits)).mean()
        return {"sparsity": self.penalty * excess * mean_gate}

    def metrics(self, decision):
        return {"experts_wanted": self.experts_wanted(decision)}
