import itertools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close

from moe_jax import MoE, MoEConfig, apply_experts
from moe_jax.routing import KEEP_ROUTING, auxiliary_loss, route

KEY = jax.random.key(1)
X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
both_backends = pytest.mark.parametrize("backend", ["xla", "cpu"])


def make(**settings):
    config = MoEConfig(**{"d_model": 8, "d_expert": 6, "num_experts": 4} | settings)
    return jax.jit(lambda: MoE(config, rngs=nnx.Rngs(0)))()


def swiglu(x, gate, up, down):
    x, gate, up, down = map(np.float64, (x, gate, up, down))
    return (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_is_a_drop_in_block_for_any_leading_axes(dtype):
    layer, x = make(), jnp.asarray(X, dtype)
    y, routing = layer.forward(x)
    chex.assert_trees_all_equal_shapes_and_dtypes(y, x)
    chex.assert_type([routing.gates, routing.balance_loss], jnp.float32)
    assert_close(layer(x[1, 2]), y[1, 2], 1e-2 if dtype == "bfloat16" else 1e-5)
    with pytest.raises(ValueError, match=r"x must be floats \[..., 8\]"):
        layer(x[..., :7])
    with pytest.raises(ValueError, match="mask must be booleans"):
        layer(x, mask=np.full((2, 5), -1e9))


@pytest.mark.parametrize("estimator", ["gates", "straight_through", "gumbel"])
def test_identical_experts_equal_a_dense_block_at_any_noise(estimator):
    layer = make(noise_std=50, estimator=estimator)
    for weight in (layer.experts.gate, layer.experts.up, layer.experts.down):
        weight[...] = jnp.broadcast_to(weight[0], weight.shape)
    assert_close(layer(X, key=KEY), swiglu(X, *(w[0] for w in layer.experts.params.to_weights())))


def test_shared_experts_are_added_once():
    layer = make(num_shared_experts=2)
    shared = [w[...].T for w in (layer.shared.gate, layer.shared.up, layer.shared.down)]
    chex.assert_shape(shared[0], (8, 12))
    assert_close(layer(X), make()(X) + swiglu(X, *shared))


@both_backends
@pytest.mark.parametrize(("top_k", "expected"), [(1, [0.1875, -0.1875]), (2, [-0.375, 0.375])])
def test_the_router_gets_its_gradient_through_the_experts(backend, top_k, expected):
    layer = make(d_model=1, d_expert=1, num_experts=2, top_k=top_k, backend=backend)
    layer.router.weight[...] = jnp.array([[math.log(3), 0]])
    layer.experts.gate[...] = jnp.full((2, 1, 1), 32.0)  # silu(32) is 32.
    layer.experts.up[...] = jnp.full((2, 1, 1), 1 / 32)
    layer.experts.down[...] = jnp.array([1.0, 3.0]).reshape(2, 1, 1)
    grads = nnx.grad(lambda layer: layer(jnp.ones((1, 1))).sum())(layer)
    assert_close(grads.router.weight[...], np.array([expected]))


@both_backends
def test_nan_in_padding_changes_no_gradient(backend):
    layer, mask = make(num_shared_experts=1, backend=backend), np.arange(10).reshape(2, 5) < 7

    @nnx.jit
    @nnx.value_and_grad
    def loss(layer, x, mask):
        y, routing = layer.forward(x, mask=mask)
        return jnp.sum(y**2) + auxiliary_loss(routing, layer.config)

    assert_close(
        loss(layer, np.where(mask[..., None], X, np.nan), mask), loss(layer, X[mask], None)
    )


def test_scanned_and_rematerialised_layers_keep_their_loss():
    layer = make(balance_loss="switch", balance_weight=0.25)
    layer.router.weight[...] = jnp.zeros((8, 4))
    stacked = jax.tree.map(lambda w: jnp.stack([w] * 3), layer)

    def loss(stacked):
        step = jax.checkpoint(lambda x, layer: layer.forward(x, key=KEY), policy=KEEP_ROUTING)
        return auxiliary_loss(jax.lax.scan(step, X, stacked)[1], layer.config)

    value, grads = jax.jit(jax.value_and_grad(loss))(stacked)
    assert value == pytest.approx(0.25)
    assert np.abs(grads.router.weight[0]).max() > 1e-4


@pytest.mark.parametrize(("policy", "reroutes"), [(KEEP_ROUTING, False), (None, True)])
def test_rematerialisation_cannot_reroute_a_near_tie(policy, reroutes):
    layer, calls = make(d_model=2, num_experts=2, top_k=1), itertools.count()
    layer.router.weight[...] = jnp.eye(2)

    def rounded_differently():  # Expert 0 wins going forward, and expert 1 when recomputed.
        return np.float32([[1, 1 + (1e-6 if next(calls) else -1e-6)]])

    def forward(experts):
        x = jax.pure_callback(rounded_differently, jax.ShapeDtypeStruct((1, 2), jnp.float32))
        routing = route(layer.router.params, x, layer.config)
        return apply_experts(experts, x, routing.experts, routing.gates).sum()

    _, grads = jax.value_and_grad(jax.checkpoint(forward, policy=policy))(layer.experts.params)
    assert [bool(grads.down[e].any()) for e in (0, 1)] == [not reroutes, reroutes]


def test_the_selection_bias_is_float32_state_and_no_parameter():
    layer = make(bias_rate=0.5)
    layer.update_bias(jnp.array([3, 1, 2, 2]))
    assert layer.router.bias[...].tolist() == [-0.5, 0.5, 0, 0]
    assert "bias" not in nnx.state(layer, nnx.Param)["router"]
