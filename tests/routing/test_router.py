import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

from moe_jax import MoEConfig
from moe_jax.routing import (
    Controls,
    RouterParams,
    apply_capacity,
    init_router,
    noise_scale,
    route,
    router_logits,
)

KEY = jax.random.key(0)


def route_logits(logits, *, bias=None, log_noise=None, options=None, **settings):
    """Routes with an identity router, so that the tokens are their own logits."""
    logits = jnp.asarray(logits, jnp.float32)
    size = logits.shape[-1]
    params = RouterParams(jnp.eye(size), log_noise=log_noise, bias=bias)
    config = MoEConfig(d_model=size, num_experts=size, **settings)
    return jax.jit(lambda p, x, o: route(p, x, config, **o))(params, logits, options or {})


@pytest.mark.parametrize("router", ["linear", "mlp"])
@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [True, False])
def test_matches_numpy(router, scores, normalize):
    config = MoEConfig(d_model=8, top_k=3, router=router, scores=scores, normalize_gates=normalize)
    params = init_router(config, KEY)
    x = np.random.default_rng(0).normal(size=(2, 5, 8))
    routing = jax.jit(route, static_argnums=2)(params, x, config)

    if router == "mlp":
        x = x @ np.float64(params.hidden)
        x = x / (1 + np.exp(-x))
    odds = np.exp(x @ np.float64(params.weight))
    values = odds / odds.sum(-1, keepdims=True) if scores == "softmax" else odds / (1 + odds)
    experts = np.argsort(-values)[..., :3]
    gates = np.take_along_axis(values, experts, -1)
    chex.assert_shape([routing.experts, routing.gates], (2, 5, 3))
    np.testing.assert_array_equal(routing.experts, experts)
    np.testing.assert_array_equal(routing.load, np.bincount(experts.ravel(), minlength=32))
    assert_close(routing.gates, gates / gates.sum(-1, keepdims=True) if normalize else gates)


def test_unnormalised_gates_stay_as_they_are():
    routing = route_logits(np.log([[0.4, 0.3, 0.2, 0.1]]), normalize_gates=False)
    assert_close(routing.gates, np.array([[0.4, 0.3]]))


def test_bfloat16_tokens_get_float32_logits():
    params = RouterParams(jnp.array([[1, 1], [0, 2**-9]], jnp.bfloat16))
    x = jnp.ones((1, 2), jnp.bfloat16)
    chex.assert_type(router_logits(params, x), jnp.float32)
    assert route(params, x, MoEConfig(num_experts=2, top_k=1)).experts.item() == 1


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_extreme_logits_keep_their_order_and_finite_gates(scores):
    routing = route_logits([[30, 40, 500], [-900, -300, -200]], scores=scores)
    np.testing.assert_array_equal(routing.experts, [[2, 1], [2, 1]])
    assert_close(routing.gates.sum(-1), np.ones(2))


def test_the_bias_chooses_but_stays_out_of_the_gates():
    scores = np.array([[0.6, 0.5, 0.1]])
    logits = np.log(scores / (1 - scores))
    routing = route_logits(logits, bias=jnp.array([0, 0, 0.45]), scores="sigmoid")
    np.testing.assert_array_equal(routing.experts, [[0, 2]])
    assert_close(routing.gates, np.array([[6 / 7, 1 / 7]]))


def test_groups_limit_the_choice():
    logits = np.log([[0.30, 0.01, 0.25, 0.24, 0.10, 0.10]])
    assert route_logits(logits, num_groups=3, top_groups=1).experts.tolist() == [[2, 3]]
    assert route_logits(logits, num_groups=3, top_groups=2).experts.tolist() == [[0, 2]]


def test_noise_decays_as_specified():
    assert noise_scale(MoEConfig(), 0) == pytest.approx(0.1)
    assert noise_scale(MoEConfig(), 100_000) == pytest.approx(0.036788, abs=1e-6)


def test_noise_has_each_experts_scale_and_is_off_in_evaluation():
    def log_ratio(options):
        theta = jnp.log(jnp.array([3.0, 4.0]))
        routing = route_logits(np.zeros((20_000, 2)), log_noise=theta, options=options)
        return np.log(routing.gates[:, 0] / routing.gates[:, 1]) * (1 - 2 * routing.experts[:, 0])

    assert log_ratio({"key": KEY, "step": 100_000}).std() == pytest.approx(5 * 0.036788, rel=0.02)
    assert not log_ratio({}).any()


def test_the_noise_scale_learns_through_the_gates_unless_frozen():
    def first_gate(theta):
        return (
            route_logits(np.zeros((50, 4)), log_noise=theta, options={"key": KEY}).gates[:, 0].sum()
        )

    assert jax.grad(first_gate)(jnp.zeros(4)).sum() > 0.1  # More noise widens the winner's lead.
    assert init_router(MoEConfig(), KEY).log_noise.tolist() == [0] * 32
    assert init_router(MoEConfig(learn_noise=False), KEY).log_noise is None


def gate_gradient(**settings):
    def gate(logits):
        return route_logits(logits, top_k=1, **settings).gates.sum()

    return jax.value_and_grad(gate)(jnp.array([math.log(3), 0]))


def test_top_1_has_a_router_gradient():
    assert_close(gate_gradient(), (0.75, np.array([0.1875, -0.1875])))


def test_straight_through_gives_a_constant_gate_the_probabilitys_gradient():
    result = gate_gradient(estimator="straight_through", normalize_gates=True)
    assert_close(result, (1.0, np.array([0.1875, -0.1875])))


def test_gumbel_temperature_shapes_the_gradient():
    result = gate_gradient(estimator="gumbel", temperature=0.5, normalize_gates=True)
    assert_close(result, (1.0, np.array([0.18, -0.18])))  # p = 0.9, and p(1 - p) / 0.5


def test_gumbel_samples_experts_by_their_probability_in_training_only():
    logits = np.tile(np.log([0.6, 0.3, 0.1]), (20_000, 1))
    settings = {"top_k": 1, "estimator": "gumbel", "noise_std": 0}
    sampled = route_logits(logits, options={"key": KEY}, **settings)
    np.testing.assert_allclose(sampled.load / 20_000, [0.6, 0.3, 0.1], atol=0.01)
    assert route_logits(logits, **settings).load.tolist() == [20_000, 0, 0]


@pytest.mark.parametrize(("normalize", "gate"), [(None, 1.0), (False, 0.4)])
def test_a_lowered_k_keeps_the_models_gate_rule(normalize, gate):
    logits = np.log([[0.4, 0.3, 0.2, 0.1]] * 2)
    controls = Controls(top_k=jnp.array([1, 2]))
    routing = route_logits(logits, options={"controls": controls}, normalize_gates=normalize)
    assert routing.experts.tolist() == [[0, -1], [0, 1]]
    assert_close(routing.gates[0], np.array([gate, 0]))


@pytest.mark.parametrize("groups", [1, 2])
def test_barred_experts_give_way_to_the_next_best(groups):
    allowed = jnp.array([[0, 0, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]], bool)
    options = {"controls": Controls(allowed=allowed)}
    routing = route_logits(np.log([[0.4, 0.3, 0.2, 0.1]] * 3), options=options, num_groups=groups)
    assert routing.experts.tolist() == [[2, 3], [3, -1], [-1, -1]]
    assert_close(routing.gates, np.array([[2 / 3, 1 / 3], [1, 0], [0, 0]]))


def test_padding_uses_no_capacity():
    experts = jnp.array([[-1], [-1], [0], [0], [0]])
    assert apply_capacity(experts, 2, 2).ravel().tolist() == [-1, -1, 0, 0, -1]


def test_drops_are_counted_and_happen_only_with_a_capacity_in_training():
    logits, training = np.tile([5.0, 0], (24, 1)), {"key": KEY, "mask": np.arange(24) >= 4}
    routing = route_logits(logits, options=training, top_k=1, capacity_factor=1.1)
    assert routing.experts.ravel().tolist() == [-1] * 4 + [0] * 11 + [-1] * 9
    assert (routing.dropped, routing.load.tolist(), routing.gates[15:].any()) == (9, [20, 0], False)
    assert route_logits(logits, options=training, top_k=1).dropped == 0
    assert route_logits(logits, top_k=1, capacity_factor=1.1).dropped == 0
