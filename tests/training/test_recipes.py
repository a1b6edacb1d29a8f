"""Muon, the schedule's stable part, and the ways of balancing a whole batch."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, random_model, tiny_config

from moe_jax.config import OptimizerConfig
from moe_jax.data import Batch
from moe_jax.parallel.mesh import make_mesh
from moe_jax.parallel.sharding import parameter_shardings
from moe_jax.routing.losses import even_bias
from moe_jax.training import optimizer
from moe_jax.training.step import gradients, init_state, train_step
from moe_jax.trees import named_leaves

BATCH = Batch(
    np.random.default_rng(0).integers(0, 256, (8, 17), np.int32),
    np.int32([16, 1, 16, 3, 16, 0, 9, 0]),
)


def newton_schulz(matrices):
    """By its effect on the singular values, in float64."""
    u, s, vt = np.linalg.svd(np.float64(matrices), full_matrices=False)
    s /= np.linalg.norm(s, 4, axis=-1, keepdims=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s[..., None, :] @ vt


@pytest.mark.parametrize("mesh", [None, (2, 2, 2)])
def test_muon_orthogonalises_each_hidden_matrix_and_each_expert(mesh):
    grads = nnx.state(random_model({"model.num_layers": 1, "moe.d_expert": 70}), nnx.Param)
    later = jax.tree.map(lambda own: own[..., ::-1], grads)
    if mesh:
        grads, later = jax.device_put(
            (grads, later), (parameter_shardings(grads, make_mesh(*mesh)),) * 2
        )
    settings = {"method": "muon", "router.method": "adamw", "weight_decay": 0, "clip_norm": 1e9}

    @functools.partial(jax.jit, static_argnums=0)
    def second_update(config, grads, later):
        rule = optimizer.by_group(config, backend="xla" if mesh else "cpu")
        _, moments = rule.update(grads, rule.init(grads), grads)
        return named_leaves(rule.update(later, moments, grads)[0])

    muon, adam = (
        tiny_config(
            {f"optimizer.{k}": v for k, v in (settings | {"method": own}).items()}
        ).optimizer
        for own in ("muon", "adamw")
    )
    expected = second_update(adam, grads, later)
    hidden = [name for name in expected if ".mixer." in name or ".experts." in name]
    assert len(hidden) == 7
    for name in hidden:
        first, second = (np.asarray(named_leaves(own)[name]) for own in (grads, later))
        nesterov = second + 0.95 * (second + 0.95 * first)
        expected[name] = -4e-3 * 0.2 * max(first.shape[-2:]) ** 0.5 * newton_schulz(nesterov)
    assert_close(second_update(muon, grads, later), expected, 2e-4)


def test_the_learning_rate_stays_at_its_peak_until_the_decay():
    config = OptimizerConfig(
        warmup_fraction=0.2, decay="linear", decay_fraction=0.4, final_rate_fraction=0
    )
    factors = optimizer.learning_rate_factor(config, 10, np.arange(10))
    np.testing.assert_allclose(factors, [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


@pytest.mark.parametrize("loss", ["std_mean", "switch"])
def test_microbatches_can_have_the_balance_loss_of_their_whole_batch(loss):
    settings = {"moe.balance_loss": loss, "moe.balance_weight": 10, "moe.noise_std": 0}
    model = random_model(settings)

    def gradient(changes):
        config = tiny_config(settings | {"model.num_layers": 2} | changes)
        return jax.jit(functools.partial(gradients, config))(model, BATCH, 0)

    parts = gradient({"optimizer.microbatches": 4, "optimizer.balance_over": "batch"})
    assert_close(parts, gradient({}), 1e-4)


def test_quantile_balancing_evens_a_skewed_load_and_ignores_padding():
    rng = np.random.default_rng(0)
    scores = (rng.uniform(size=(4000, 8)) * np.linspace(0.3, 1, 8)).astype("f")
    mask = np.arange(4000) < 3000
    scores[~mask, 0] = 100
    bias = np.zeros(8, "f")
    for _ in range(10):
        bias = jax.jit(even_bias, static_argnums=3)(scores, bias, mask, 2)
    load = np.bincount(np.argsort(-scores[mask] - np.asarray(bias))[:, :2].ravel())
    np.testing.assert_allclose(load, 750, atol=20)
    assert abs(bias.mean()) < 1e-6


def test_a_step_moves_the_bias_towards_the_even_one():
    frozen = {"optimizer.learning_rate": 0, "moe.noise_std": 0}
    config = tiny_config(frozen | {"moe.bias_update": "quantile", "moe.bias_rate": 1})
    step = jax.jit(functools.partial(train_step, config))
    state = init_state(config)
    batch = Batch(np.random.default_rng(0).integers(0, 256, (40, 17)), np.full(40, 16))
    spreads = []
    for _ in range(8):
        state, totals, _ = step(state, batch)
        spreads.append(np.ptp(totals.routing.load))
    assert spreads[-1] < spreads[0] / 3
