"""The sharded expert layer against the dense reference, on simulated devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import MESHES, assert_close, layer_case, random_choices, reference, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from moe_jax import ExpertParams, MoE, MoEConfig, apply_experts
from moe_jax.parallel import apply_experts_sharded, exchange, make_mesh, parameter_shardings
from moe_jax.routing import auxiliary_loss

every_mesh = pytest.mark.parametrize("shape", MESHES, ids=str)


@every_mesh
@pytest.mark.parametrize("backend", ["xla", "cpu"])
def test_any_skew_equals_the_dense_reference(shape, backend):
    layer = with_gradients(functools.partial(apply_experts_sharded, backend=backend))
    even = random_choices(157, 3, 16)
    loads = {
        "even": even,
        "skewed": random_choices(157, 3, 16, skew=3),
        "all on one shard": np.tile([15, 14, 15], (157, 1)),
        "one sender overflows": np.where(np.arange(157)[:, None] < 20, [0, 1, 0], even),
        "skipped slots": np.where(even % 3 == 0, [-1, 16, -9], even),
        "nothing": np.full((157, 3), -1),
    }
    with jax.set_mesh(make_mesh(*shape)):
        for experts in loads.values():
            params, x, experts, gates, dy = case = layer_case(experts, 12, 8, 16)
            skipped = (experts < 0) | (experts > 15)
            x, gates = (
                jnp.where(skipped.all(1)[:, None], np.nan, x),
                np.where(skipped, np.nan, gates),
            )
            assert_close(layer(params, x, experts, gates, dy), reference(*case))


@pytest.mark.parametrize("backend", ["xla", "cpu", "mosaic"])
def test_bfloat16(backend, mosaic_on_cpu):
    case = layer_case(random_choices(64, 2, 8, skew=3), 12, 8, 8, "bfloat16")
    layer = with_gradients(functools.partial(apply_experts_sharded, backend=backend))
    with jax.set_mesh(make_mesh(2, 2, 2)):
        assert_close(layer(*case), reference(*case), 3e-2)


def test_forward_mode():
    params, x, experts, gates, dx = layer_case(random_choices(16, 2, 4), 4, 4, 4)

    def tangent(layer):
        return jax.jit(lambda: jax.jvp(lambda x: layer(params, x, experts, gates), (x,), (dx,)))()

    expected = tangent(apply_experts)
    with jax.set_mesh(make_mesh(2, 2, 2)):
        assert_close(tangent(apply_experts_sharded), expected)


@settings(max_examples=25)
@given(st.integers(0, 1000), st.sampled_from([0, 2, 50]))
def test_rounds_keep_to_their_room_and_send_a_token_to_a_shard_once(seed, skew):
    experts = random_choices(40, 4, 12, skew, seed)
    room, later = exchange.rooms(40, 4, shards=4, local_experts=3)
    waiting, sent = exchange.slots_by_shard(experts, 4, 3), []
    while waiting.any():
        plan, waiting = jax.jit(exchange.plan_round, static_argnums=(2, 3))(
            experts, waiting, room, 3
        )
        assert (np.asarray(plan.experts) >= 0).sum((1, 2)).max() <= room.slots
        sent += [(t, shard) for shard, row in enumerate(plan.token.tolist()) for t in row if t < 40]
        room = later
    assert sorted(sent) == sorted({(t, e // 3) for t in range(40) for e in experts[t]})


def test_gate_and_up_are_split_alike():
    params = ExpertParams.from_weights([[[1.0, 2.0]]], [[[3.0, 4.0]]], np.ones((1, 2, 1), "f"))
    with jax.set_mesh(make_mesh(model=2)):
        y = apply_experts_sharded(
            params, jnp.ones((1, 1)), jnp.zeros((1, 1), int), jnp.ones((1, 1))
        )
    assert y.item() == pytest.approx(9.23955)


def test_a_mesh_that_does_not_divide_the_experts_is_refused():
    case = layer_case([[0]], 4, 4, 3)
    with jax.set_mesh(make_mesh(expert=2)), pytest.raises(ValueError, match="divide 3 experts"):
        apply_experts_sharded(*case[:4])


def test_inside_a_shard_map_over_experts_is_refused():
    layer = jax.shard_map(apply_experts_sharded, in_specs=P("expert"), out_specs=P("expert"))
    with jax.set_mesh(make_mesh(expert=2)), pytest.raises(ValueError, match="inside a shard_map"):
        jax.eval_shape(layer, *layer_case([[0], [1]], 4, 4, 2)[:4])


def test_stacked_layers_are_split_by_expert():
    def stack(tree):
        return jax.eval_shape(lambda: jax.tree.map(lambda w: jnp.stack([w] * 6), tree))

    layer, mesh = block(num_shared_experts=1), make_mesh(2, 2, 2)
    specs = parameter_shardings(stack(layer), mesh)
    assert specs.experts.down.get_value().spec == P(None, "expert", None, "model")
    assert specs.shared.up.get_value().spec == P(None, "model", "expert")
    bare = parameter_shardings(stack(layer.experts.params), mesh)
    assert bare.gate.spec == P(None, "expert", "model", None)


def block(**settings):
    config = MoEConfig(**{"d_model": 4, "d_expert": 4, "num_experts": 8} | settings)
    return jax.jit(lambda: MoE(config, rngs=nnx.Rngs(0)))()


@every_mesh
def test_the_shared_expert_is_added_once(shape):
    with jax.set_mesh(make_mesh(*shape)):
        layer = block(d_model=1, num_shared_experts=1)
        for part, output in ((layer.experts, 1), (layer.shared, 10)):
            part.gate[...] = jnp.full(part.gate.shape, 32.0)  # silu(32) is 32.
            part.up[...] = jnp.full(part.up.shape, 1 / 32)
            part.down[...] = jnp.full(part.down.shape, output / 4)
        layer = jax.device_put(layer, parameter_shardings(layer, jax.sharding.get_mesh()))
        assert_close(layer(jnp.ones((8, 1))), np.full((8, 1), 11))


def test_the_balance_loss_is_taken_over_all_shards():
    x = np.log([[0.9, 0.1]] * 2 + [[0.1, 0.9]] * 2, dtype="f")

    @jax.jit
    @jax.value_and_grad
    def loss(x):
        layer = block(d_model=2, num_experts=2, top_k=1, balance_loss="switch", balance_weight=1)
        layer.router.weight[...] = jnp.eye(2)
        return auxiliary_loss(layer.forward(x)[1], layer.config)

    with jax.set_mesh(make_mesh(data=2)):
        value, gradient = loss(jax.device_put(x, P("data")))
    assert value == pytest.approx(1.0)
    np.testing.assert_allclose(gradient, loss(x)[1], atol=1e-7)


def test_data_shards_draw_their_own_noise_and_model_replicas_agree():
    with jax.set_mesh(make_mesh(data=2, model=2)):
        x = jax.device_put(np.zeros((32, 4), "f"), P("data"))
        experts = block().forward(x, key=jax.random.key(0))[1].experts
    (first, replica), (second, _) = np.reshape(
        [s.data for s in experts.addressable_shards], (2, 2, -1)
    )
    np.testing.assert_array_equal(first, replica)
    assert (first != second).mean() > 0.5


@pytest.mark.parametrize("axes", [("expert",), ("data", "expert", "model"), ("expert", "other")])
def test_the_block_works_on_a_users_mesh_with_explicit_axes(axes):
    @jax.jit
    @jax.value_and_grad
    def loss(layer, x):
        y, routing = layer.forward(x, key=jax.random.key(0))
        return jnp.sum((x + y) ** 2) + auxiliary_loss(routing, layer.config)

    layer, x = block(num_shared_experts=1), np.random.default_rng(0).normal(size=(4, 3, 4))
    mesh = jax.make_mesh((2,) * len(axes), axes)
    expected = loss(layer, x)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(layer, parameter_shardings(layer, mesh))
        assert_close(loss(sharded, jax.device_put(x, P("expert"))), expected)
