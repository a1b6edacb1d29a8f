"""How the `MoE` block's time follows the numbers of tokens and experts, and decoding a context."""

import itertools
import time

import jax
import jax.numpy as jnp
from common import blocking, interleaved, table
from flax import nnx

import moe_jax
from moe_jax.config import Sampling
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence

D_MODEL = 384
WIDTH = 320
TOP_K = 4


@jax.jit
def gradients(layer, x):
    def objective(layer, x):
        y, routing = layer.forward(x, key=jax.random.key(0))
        return jnp.sum(y * x) + routing.balance_loss

    return jax.grad(objective, (0, 1))(layer, x)


def block():
    columns = "Experts", "Tokens", "First call", "Forward", "GFLOP/s", "With gradients", "GFLOP/s"
    row = table(f"The block, with its router: D = {D_MODEL}, F = {WIDTH}, k = {TOP_K}", *columns)
    for count, tokens in itertools.product((8, 256), (1, 100, 3000, 65536)):
        config = moe_jax.MoEConfig(d_model=D_MODEL, d_expert=WIDTH, num_experts=count, top_k=TOP_K)
        layer = moe_jax.MoE(config, rngs=nnx.Rngs(0))
        x = jax.random.normal(jax.random.key(1), (tokens, D_MODEL))
        calls = {1: blocking(layer, x), 3: blocking(gradients, layer, x)}
        start = time.perf_counter()
        calls[1]()
        cells = [f"{time.perf_counter() - start:.1f} s"]
        for passes, seconds in interleaved(calls, 3).items():
            work = passes * 6 * tokens * TOP_K * D_MODEL * WIDTH
            cells += [f"{seconds * 1e3:,.1f} ms", f"{work / seconds / 1e9:.0f}"]
        row(count, f"{tokens:,}", *cells)


def context():
    config = moe_jax.Config()
    model = jax.jit(lambda: moe_jax.Transformer(config.model, config.moe, rngs=nnx.Rngs(0)))()
    engine = Engine(model, cache_tokens=1 << 17)
    engine.warm_up()
    row = table("The default model, by context", "Context", "Prefill, tokens/s", "Decode, tokens/s")
    for length in (650, 6500, 65000):
        start = time.perf_counter()
        sequence = Sequence([7] * length, Sampling(max_tokens=101))
        first, *_, last = (time.perf_counter() for _ in engine.run([sequence]))
        row(f"{length:,}", f"{length / (first - start):,.0f}", f"{100 / (last - first):,.0f}")


if __name__ == "__main__":
    block()
    context()
