"""A float64 reference for the expert layer, and what else several test files share.

`scripts/gpu` uses this too, so it imports no test tools.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax import Config, ExpertParams
from moe_jax.model import model_shapes

ROOT = Path(__file__).parent.parent
MESHES = [(8, 1, 1), (1, 8, 1), (1, 2, 4), (2, 2, 2)]
TINY = {
    "steps": 6,
    "log_every": 1,
    "eval_batches": 1,
    "model.d_model": 16,
    "model.num_layers": 1,
    "moe.d_expert": 16,
    "moe.num_experts": 8,
    "data.batch_size": 8,
    "data.seq_len": 16,
    "data.validation_fraction": 0.1,
}


def tiny_config(changes=None):
    return Config.from_dict(TINY | (changes or {}))


_SLIDING = {"model.sliding_window": 20, "model.full_attention_layers": (1,)}
# Settings for `random_model` that between them have each block of the published families.
BLOCKS = {
    "delta": {
        **{"model.delta.layers": (0,), "model.delta.key_heads": 2, "model.delta.key_dim": 6},
        **{"model.attention_gate": True, "model.rope_dim": 4},
    },
    "latent": {
        **{"model.latent.kv_rank": 16, "model.latent.query_rank": 8, "model.latent.value_dim": 16},
        **{"model.rope_dim": 4, "model.rope_interleaved": True, "moe.routed_scale": 2.5},
    },
    "sinks": {
        **_SLIDING,
        **{"model.attention_sinks": True, "model.out_bias": True, "moe.router_bias": True},
        **{"moe.expert": "clamped_swiglu", "moe.expert_args.limit": 1.0},
    },
    "norms": {
        **_SLIDING,
        **{"model.full_attention.head_dim": 12, "model.full_attention.keys_as_values": True},
        **{"model.value_norm": True, "model.output_norms": True, "model.layer_scales": True},
        **{"moe.branch_norm_eps": 0.01, "moe.num_shared_experts": 1, "moe.router": "scaled"},
    },
}


def random_model(changes=None):
    """A two-layer model in which no weight has its initial value, so that each one matters."""
    config = tiny_config({"model.num_layers": 2, "model.d_model": 32} | (changes or {}))
    rng = np.random.default_rng(0)

    def fill(leaf):
        centre, spread = (1, 0.3) if leaf.ndim == 1 else (0, 1.5 * leaf.shape[-1] ** -0.5)
        return jnp.asarray(rng.normal(centre, spread, leaf.shape).astype("f"))

    return jax.tree.map(fill, model_shapes(config.model, config.moe))


def assert_close(actual, expected, tolerance=1e-5):
    """Compares leaf by leaf, relative to the largest value in each expected leaf."""
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), want in pairs:
        got = np.asarray(got).astype(np.float64)
        want = np.asarray(want).astype(np.float64)
        assert got.shape == want.shape, path
        limit = tolerance * np.abs(want).max(initial=0)
        np.testing.assert_allclose(got, want, 0, limit, equal_nan=False, err_msg=str(path))


def layer_case(experts, d_model, width, num_experts, dtype="float32", seed=0):
    """Random params, x, gates and dy around the given choices: the arguments of `reference`."""
    rng = np.random.default_rng(seed)
    experts = np.asarray(experts, np.int32)

    def normal(*shape, std=1.0):
        return jnp.asarray((std * rng.standard_normal(shape)).astype(jnp.dtype(dtype)))

    params = ExpertParams.from_weights(
        normal(num_experts, d_model, width, std=d_model**-0.5),
        normal(num_experts, d_model, width, std=d_model**-0.5),
        normal(num_experts, width, d_model, std=width**-0.5),
    )
    gates = rng.uniform(0.1, 1, experts.shape).astype(np.float32)
    return params, normal(len(experts), d_model), experts, gates, normal(len(experts), d_model)


def random_choices(tokens, top_k, num_experts, skew=0.0, seed=0):
    rng = np.random.default_rng(seed)
    preference = skew * rng.normal(size=num_experts) + rng.gumbel(size=(tokens, num_experts))
    return np.argsort(-preference)[:, :top_k]


def groups(*sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))[:, None]


CASES = {  # experts, D, F, E
    "tile edges": (groups(257, 255), 72, 160, 2),
    "odd widths": (random_choices(37, 3, 5), 7, 13, 5),
    "one token": ([[3, 1]], 32, 48, 64),
    "one busy expert": (groups(1500, 0, 3), 130, 66, 3),
    "deep products": (random_choices(40, 2, 3), 802, 790, 3),
    "few rows, shared out": (random_choices(9, 3, 4, skew=2), 528, 272, 4),
    "same expert twice": ([[0, 0], [1, 1], [0, 1]], 8, 8, 2),
}


def reference(params, x, experts, gates, dy):
    """y and its gradients by params, x and gates: every expert on every token, in NumPy float64."""
    w_gate, w_up, w_down, x, gates, dy = (
        np.asarray(a).astype(np.float64) for a in (*(w.mT for w in params), x, gates, dy)
    )
    chosen = np.asarray(experts)[None] == np.arange(len(w_gate))[:, None, None]  # [E, T, K]
    weight = (chosen * gates).sum(-1, keepdims=True)
    gate = x @ w_gate
    up = x @ w_up
    s = (1 + np.tanh(gate / 2)) / 2
    out = (gate * s * up) @ w_down
    d_hidden = (weight * dy) @ w_down.mT
    d_gate = d_hidden * up * (s + gate * s * (1 - s))
    d_up = d_hidden * gate * s
    d_params = d_gate.mT @ x, d_up.mT @ x, (weight * dy).mT @ (gate * s * up)
    dx = (d_gate @ w_gate.mT + d_up @ w_up.mT).sum(0)
    d_gates = (chosen * (out * dy).sum(-1, keepdims=True)).sum(0)
    return (weight * out).sum(0), (d_params, dx, d_gates)


def with_gradients(layer):
    """`layer(params, x, experts, gates)` as a jitted function like `reference`."""

    def run(params, x, experts, gates, dy):
        y, pullback = jax.vjp(lambda p, x, g: layer(p, x, experts, g), params, x, gates)
        return y, pullback(dy)

    return jax.jit(run)


def train_command(workdir, changes):
    fields = [f"--config.{name}={value}" for name, value in (TINY | changes).items()]
    return [sys.executable, "-m", "moe_jax", "train", f"--workdir={workdir}", *fields]


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def start(command, **options):
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def lines_logged(workdir):
    file = Path(workdir, "metrics.jsonl")
    return file.read_bytes().count(b"\n") if file.exists() else 0


def read_metrics(workdir):
    return [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]


def logged_losses(workdir):
    return [(r["step"], r["loss"], r.get("validation_loss")) for r in read_metrics(workdir)]
