"""Generation on a GPU, with random weights in the shape of Qwen3-30B-A3B."""

import time

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax import ModelConfig, MoEConfig
from moe_jax.checkpoints.dtypes import held_in
from moe_jax.config import Sampling
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence
from moe_jax.model import model_shapes
from moe_jax.parameters import map_parameters
from moe_jax.trees import count_bytes

PROMPT_TOKENS = 512
NEW_TOKENS = 64
SIZES = {"vocab_size": 151936, "head_dim": 128}
WIDTH = 2048
HEADS = 32
KV_HEADS = 4
EXPERTS = 128
TOP_K = 8
EXPERT_WIDTH = 768


def random_model(layers, backend="auto"):
    config = ModelConfig(
        **SIZES,
        d_model=WIDTH,
        num_layers=layers,
        num_heads=HEADS,
        num_kv_heads=KV_HEADS,
        qk_norm="head",
        tie_embeddings=False,
        dtype="bfloat16",
    )
    moe = MoEConfig(num_experts=EXPERTS, top_k=TOP_K, d_expert=EXPERT_WIDTH, backend=backend)
    shapes = held_in(model_shapes(config, moe), "bfloat16")
    seeds = iter(range(1 << 20))

    def fill(leaf, info):
        if info.role == "norm":
            return jnp.ones(leaf.shape, leaf.dtype)
        # Large embeddings keep tokens distinct, so that they go to different experts.
        limit = 2.0 if info.role == "embedding" else 0.02
        key = jax.random.key(next(seeds))
        return jax.random.uniform(key, leaf.shape, leaf.dtype, -limit, limit)

    return map_parameters(fill, shapes)


def bytes_per_token(model):
    """The weights that one token meets, and the keys and values of half of the answer."""
    experts = count_bytes([layer.experts for layer in model.moe_layers.values()])
    weights = count_bytes(model) - count_bytes(model.embedding) - experts * (1 - TOP_K / EXPERTS)
    per_position = 2 * 2 * KV_HEADS * SIZES["head_dim"] * len(model.blocks)
    return weights + per_position * (PROMPT_TOKENS + NEW_TOKENS / 2)


def copy_bandwidth():
    """Bytes a second, read and written, of a pass over 1 GB."""
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = increment(jnp.arange(1 << 28)).block_until_ready()
    start = time.perf_counter()
    for _ in range(100):
        x = increment(x)
    x.block_until_ready()
    return 100 * 2 * x.nbytes / (time.perf_counter() - start)


def engine_speeds(engine, count):
    """Tokens a second in prefill, and in the steps where all `count` sequences decode."""
    prompts = np.random.default_rng().integers(0, SIZES["vocab_size"], (count, PROMPT_TOKENS))
    sequences = [Sequence(prompt, Sampling(max_tokens=1000)) for prompt in prompts.tolist()]
    for sequence in sequences:
        engine.add(sequence)
    start = time.perf_counter()
    while not all(sequence.generated for sequence in sequences):
        engine.step()
    middle = time.perf_counter()
    for _ in range(NEW_TOKENS):
        engine.step()
    end = time.perf_counter()
    for sequence in sequences:
        assert not sequence.finish_reason, sequence.finish_reason
        engine.finish(sequence, "stop")
    return prompts.size / (middle - start), count * NEW_TOKENS / (end - middle)


def measure_engine(layers):
    bandwidth = copy_bandwidth()
    model = random_model(layers)
    engine = Engine(model, max_batch=16)
    results = {"limit": bandwidth / bytes_per_token(model)}
    for count in (1, 16):
        _, *rounds = (engine_speeds(engine, count) for _ in range(4))
        prefill, decode = np.median(rounds, axis=0)
        results |= {f"prefill {count}": prefill, f"decode {count}": decode}
    return results


def measure_transformers(layers):
    import torch
    import transformers

    config = transformers.Qwen3MoeConfig(
        **SIZES,
        hidden_size=WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        moe_intermediate_size=EXPERT_WIDTH,
        norm_topk_prob=True,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def seconds(count, new):
        prompts = torch.randint(config.vocab_size, (count, PROMPT_TOKENS), device="cuda")
        start = time.perf_counter()
        model.generate(prompts, max_new_tokens=new, min_new_tokens=new, do_sample=False).cpu()
        return time.perf_counter() - start

    results = {}
    for count in (1, 16):
        seconds(count, 4)
        first = min(seconds(count, 1) for _ in range(3))
        rest = seconds(count, 1 + NEW_TOKENS) - first
        results[f"prefill {count}"] = count * PROMPT_TOKENS / first
        results[f"decode {count}"] = count * NEW_TOKENS / rest
    return results
