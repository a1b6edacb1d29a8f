import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

from moe_jax import MoEConfig, routing

A, B = np.log([0.9, 0.1]), np.log([0.1, 0.9])


def record(logits, mask=None, top_k=1, balance_loss="switch", **settings):
    logits = jnp.asarray(logits)
    size = logits.shape[-1]
    config = MoEConfig(num_experts=size, top_k=top_k, balance_loss=balance_loss, **settings)
    mask = None if mask is None else jnp.asarray(mask)
    run = jax.jit(routing.route, static_argnums=2)
    return run(routing.RouterParams(jnp.eye(size)), logits, config, mask=mask)


def test_softmax_is_applied_once():
    assert record([A]).balance_loss == pytest.approx(1.8)


def test_switch_uses_probabilities_and_shares_that_sum_to_one():
    assert record(np.log([[0.4, 0.3, 0.2, 0.1]]), top_k=2).balance_loss == pytest.approx(1.4)


def test_sigmoid_scores_are_normalised_first():
    scores = np.array([[0.9, 0.3]])
    loss = record(np.log(scores / (1 - scores)), scores="sigmoid").balance_loss
    assert loss == pytest.approx(2 * 0.75)


def test_padding_is_left_out():
    result = record([A, B, A, A * np.nan], mask=[True, True, False, False])
    assert result.balance_loss == pytest.approx(1.0)
    assert result.load.tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["std_mean", "switch", "switch_sequence"])
def test_all_padding_gives_zero_with_finite_gradients(kind):
    def loss(logits):
        result = record(logits, mask=[False, False], balance_loss=kind)
        return result.balance_loss + result.z_loss + result.gates.sum()

    assert_close(jax.value_and_grad(loss)(jnp.array([A, B])), (0.0, np.zeros((2, 2))))


def test_layers_are_not_pooled_before_the_loss():
    layers = jax.tree.map(lambda *r: jnp.stack(r), record([A, A]), record([B, B]))
    assert routing.auxiliary_loss(layers, MoEConfig(balance_weight=1)) == pytest.approx(1.8)


def test_switch_per_sequence_ignores_empty_sequences():
    logits, mask = [[A, A], [B, B], [A, B]], [[True, True], [True, True], [False, False]]
    assert record(logits, mask).balance_loss == pytest.approx(1.0)
    assert record(logits, mask, balance_loss="switch_sequence").balance_loss == pytest.approx(1.8)


def test_std_over_mean_has_the_value_of_counts_and_the_gradient_of_probabilities():
    def loss(logits):
        return routing.auxiliary_loss(record(logits, balance_loss="std_mean"), MoEConfig())

    value, gradient = jax.value_and_grad(loss)(jnp.array([A, A, A, B]))
    assert value == pytest.approx(0.5 * 0.01)
    # With two experts the loss is u₀ - u₁, and each of four tokens adds 2·p₀·p₁ / 4 to its slope.
    assert_close(gradient, 0.01 * np.tile([0.045, -0.045], (4, 1)))


@pytest.mark.parametrize("experts", [2, 3, 7])
def test_std_over_mean_is_flat_at_perfect_balance(experts):
    load, probs = jnp.full(experts, 11), jax.nn.softmax(jnp.arange(experts, dtype=float))
    result = jax.value_and_grad(routing.std_mean_loss, 1)(load, probs)
    assert_close(result, (0.0, np.zeros(experts)))


def test_z_loss():
    result = record([[0.0, 0], [1, 1], [9, 9]], mask=[True, True, False])
    expected = (math.log(2) ** 2 + (1 + math.log(2)) ** 2) / 2
    config = MoEConfig(balance_weight=0, z_weight=0.5)
    assert routing.auxiliary_loss(result, config) == pytest.approx(expected / 2)


def test_the_bias_moves_towards_even_load_in_float32():
    bias = jnp.ones(2)
    assert_close(routing.update_bias(bias, jnp.array([3, 1]), 0.25), np.array([0.75, 1.25]))
    assert_close(routing.update_bias(bias, jnp.array([2, 2]), 0.25), np.ones(2))
    assert_close(routing.update_bias(bias, 2**25 + jnp.array([0, 1]), 0.25), np.array([1.25, 0.75]))
    for _ in range(100):
        bias = routing.update_bias(bias, jnp.array([3, 1]), 0.001)
    assert_close(bias, np.array([0.9, 1.1]))


def test_measures():
    load = np.array([[4] * 32, [64, 64] + [0] * 30, [0] * 32])
    chex.assert_shape(routing.load_share(load), (3, 32))
    assert_close(routing.entropy(load), np.array([5, 1, 0]))
    assert_close(routing.imbalance(load), np.array([0, 15, 0]))
    assert_close(routing.load_std(load), (load / 128).std(-1))
    assert routing.dead_experts(load).tolist() == [0, 30, 32]
    assert routing.collapsed(load, 2).tolist() == [False, True, False]
    assert routing.collapse_threshold(32, 2) == 2.5
    assert not routing.collapsed([5] * 7, top_k=7)
