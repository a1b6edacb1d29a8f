"""The expert layer on CPU, forward and backward, against transformers and `lax.ragged_dot`."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import torch
from common import (
    blocking,
    forward_backward,
    interleaved,
    layer_inputs,
    ragged_dot_layer,
    table,
    to_torch,
)
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from moe_jax import apply_experts

SHAPES = {  # T, D, F, E, k
    "small": (2048, 128, 128, 32, 2),
    "coarse": (4096, 512, 1024, 32, 2),
    "fine": (2048, 768, 256, 32, 8),
    "wide": (3000, 640, 352, 128, 6),
    "few tokens": (128, 512, 1024, 32, 2),
}
LOADS = {"even": 0.0, "skewed": 1.5}


def ours(backend):
    return forward_backward(functools.partial(apply_experts, backend=backend))


def grouped_mm(params, x, experts, gates, dy):
    """transformers' layer on the same numbers. Its function returns y."""
    num_experts, width, d_model = params.gate.shape
    config = MixtralConfig(
        hidden_size=d_model,
        intermediate_size=width,
        num_local_experts=num_experts,
        experts_implementation="grouped_mm",
    )
    layer = MixtralExperts(config)
    layer.gate_up_proj.data = to_torch(jnp.concatenate([params.gate, params.up], 1))
    layer.down_proj.data = to_torch(params.down)
    x, experts, gates, dy = map(to_torch, (x, experts, gates, dy))
    inputs = [*layer.parameters(), x.requires_grad_(), gates.requires_grad_()]

    def run():
        y = layer(x, experts, gates)
        torch.autograd.grad(y, inputs, dy)
        return y

    return run


def against_transformers():
    row = table(
        "Against transformers' grouped_mm",
        *("Shape: T, D, F, E, k", "Load", "float32", "Speed-up", "bfloat16", "Speed-up"),
    )
    for (name, shape), (load, skew) in itertools.product(SHAPES.items(), LOADS.items()):
        cells = []
        for dtype in ("float32", "bfloat16"):
            inputs = layer_inputs(shape, dtype, skew)
            runs = {"cpu": blocking(ours("cpu"), *inputs), "peer": grouped_mm(*inputs)}
            theirs = runs["peer"]().detach().float()
            np.testing.assert_allclose(np.float32(runs["cpu"]()[0]), theirs, atol=0.05)
            seconds = interleaved(runs)
            cells += [f"{seconds['cpu'] * 1e3:.1f} ms", f"{seconds['peer'] / seconds['cpu']:.1f}×"]
        row(f"{name}: {', '.join(map(str, shape))}", load, *cells)


def against_ragged_dot():
    row = table(
        "Against lax.ragged_dot, float32",
        *(
            "Shape",
            "Load",
            "ragged_dot",
            "cpu speed-up",
            "xla speed-up",
            "cpu memory",
            "xla memory",
        ),
    )
    for name, (load, skew) in itertools.product(("small", "coarse", "fine"), LOADS.items()):
        inputs = layer_inputs(SHAPES[name], "float32", skew)
        layers = {
            "ragged": forward_backward(ragged_dot_layer),
            "cpu": ours("cpu"),
            "xla": ours("xla"),
        }
        given = dict.fromkeys(layers, inputs) | {"ragged": (inputs[0].to_weights(), *inputs[1:])}
        compiled = {key: layer.lower(*given[key]).compile() for key, layer in layers.items()}
        memory = {key: c.memory_analysis().temp_size_in_bytes for key, c in compiled.items()}
        seconds = interleaved({key: blocking(c, *given[key]) for key, c in compiled.items()})
        row(
            name,
            load,
            f"{seconds['ragged'] * 1e3:,.0f} ms, {memory['ragged'] / 1e6:,.0f} MB",
            *(f"{seconds['ragged'] / seconds[key]:.0f}×" for key in ("cpu", "xla")),
            *(f"1/{memory['ragged'] / memory[key]:.0f}" for key in ("cpu", "xla")),
        )


if __name__ == "__main__":
    against_transformers()
    against_ragged_dot()
