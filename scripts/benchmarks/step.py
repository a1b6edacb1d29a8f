"""A whole float32 training step on CPU, against the same Mixtral model in transformers.

Both sides route, add a balance loss, clip, and take an AdamW step; PyTorch's is the fused one.
"""

import functools

import jax
import numpy as np
import torch
from common import interleaved, table, to_torch
from transformers import MixtralConfig, MixtralForCausalLM

from moe_jax.config import Config, DataConfig, ModelConfig, MoEConfig
from moe_jax.data import Batch
from moe_jax.model import count_parameters
from moe_jax.training.allocator import keep_freed_memory
from moe_jax.training.step import init_state, train_step

SHAPES = {  # layers, D, heads, F, E, k, batch, sequence
    "small": (3, 128, 4, 128, 32, 2, 16, 128),
    "coarse": (2, 512, 8, 1024, 32, 2, 8, 512),
    "fine": (2, 512, 8, 192, 64, 8, 8, 256),
    "long": (2, 256, 4, 512, 16, 2, 2, 2048),
}


def ours(config, batch):
    state = init_state(config)
    step = jax.jit(functools.partial(train_step, config), donate_argnums=0)

    def run():
        nonlocal state
        state = jax.block_until_ready(step(state, batch))[0]

    return run, count_parameters(state.model).total


def peer(config, batch):
    model = MixtralForCausalLM(
        MixtralConfig(
            vocab_size=config.model.vocab_size,
            hidden_size=config.model.d_model,
            num_hidden_layers=config.model.num_layers,
            num_attention_heads=config.model.num_heads,
            num_key_value_heads=config.model.kv_heads,
            intermediate_size=config.moe.d_expert,
            num_local_experts=config.moe.num_experts,
            num_experts_per_tok=config.moe.top_k,
            output_router_logits=True,
            use_cache=False,
            experts_implementation="grouped_mm",
            attn_implementation="sdpa",
        )
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer.learning_rate, fused=True)
    tokens = to_torch(batch.tokens[:, :-1])

    def run():
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return run, model.num_parameters()


def main():
    keep_freed_memory()  # As `moe-jax train` does. PyTorch shares the process, and gains too.
    row = table(
        "Training step against transformers",
        *("Shape: layers, D, heads, F, E, k, B, S", "Parameters", "Step", "Tokens/s", "Speed-up"),
    )
    for name, shape in SHAPES.items():
        layers, d_model, heads, width, num_experts, top_k, rows, length = shape
        config = Config(
            model=ModelConfig(num_layers=layers, d_model=d_model, num_heads=heads),
            moe=MoEConfig(d_expert=width, num_experts=num_experts, top_k=top_k),
            data=DataConfig(batch_size=rows, seq_len=length),
        )
        tokens = np.random.default_rng(0).integers(0, 256, (rows, length + 1), np.int32)
        batch = Batch(tokens, np.full(rows, length, np.int32))
        (our_step, size) = ours(config, batch)
        (peer_step, peer_size) = peer(config, batch)
        assert size == peer_size + layers * num_experts  # Ours also learns a noise scale.
        seconds = interleaved({"ours": our_step, "peer": peer_step})
        row(
            f"{name}: {', '.join(map(str, shape))}",
            f"{size / 1e6:.0f} M",
            f"{seconds['ours'] * 1e3:,.0f} ms",
            f"{rows * length / seconds['ours']:,.0f}",
            f"{seconds['peer'] / seconds['ours']:.1f}×",
        )


if __name__ == "__main__":
    main()
