import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, tiny_config

from moe_jax.config import GroupConfig, OptimizerConfig
from moe_jax.data import Batch
from moe_jax.parameters import ParamInfo, map_parameters
from moe_jax.training import optimizer
from moe_jax.training.step import gradients, init_state, train_step

TOKENS = np.random.default_rng(0).integers(0, 256, (8, 17), np.int32)
BATCH = Batch(TOKENS, np.int32([16, 1, 16, 3, 16, 0, 9, 0]))
new_state = jax.jit(init_state, static_argnums=0)


def raw_gradients(changes, batch):
    config = tiny_config({"moe.noise_std": 0} | changes)
    return jax.jit(functools.partial(gradients, config))(new_state(config).model, batch, 0)


def test_accumulation_weighs_every_token_alike():
    whole = raw_gradients({"moe.balance_weight": 0}, BATCH)
    parts = raw_gradients({"moe.balance_weight": 0, "optimizer.microbatches": 4}, BATCH)
    assert_close(
        (parts[0], parts[1].loss, parts[1].routing.load),
        (whole[0], whole[1].loss, whole[1].routing.load),
    )

    model = new_state(tiny_config({"moe.noise_std": 0})).model
    log_probs = jax.nn.log_softmax(model(TOKENS[:, :-1]).logits)
    losses = -np.take_along_axis(np.asarray(log_probs), TOKENS[:, 1:, None], -1)[..., 0]
    assert_close(parts[1].loss, losses[np.arange(16) < BATCH.lengths[:, None]].mean())


def test_the_balance_gradient_does_not_grow_with_the_number_of_microbatches():
    repeated, strong = (
        jax.tree.map(lambda a: np.repeat(a[:2], 4, 0), BATCH),
        {"moe.balance_weight": 10},
    )
    whole = raw_gradients(strong, repeated)
    assert_close(raw_gradients(strong | {"optimizer.microbatches": 4}, repeated), whole)


def test_a_step_moves_the_bias_and_a_non_finite_one_changes_nothing():
    config = tiny_config({"moe.bias_rate": 0.125, "model.tie_embeddings": True})
    step = jax.jit(functools.partial(train_step, config))
    state, totals, _ = step(new_state(config), BATCH)
    load = np.asarray(totals.routing.load[0])
    bias = state.model.blocks[0].ffn.router.bias[...]
    np.testing.assert_array_equal(bias, 0.125 * np.sign(load.mean() - load))

    good = state.model.norm.scale[...]
    state.model.norm.scale[...] = good * jnp.inf
    skipped = step(step(state, BATCH)[0], BATCH)[0]
    chex.assert_trees_all_equal(skipped[:2], state[:2])
    assert (skipped.step, skipped.skipped, skipped.skipped_in_a_row) == (3, 2, 2)
    skipped.model.norm.scale[...] = good
    assert step(skipped, BATCH)[0][2:] == (4, 2, 0)


def test_parameters_fall_into_three_groups():
    config = tiny_config({"moe.router": "mlp", "moe.num_shared_experts": 1})
    params = jax.eval_shape(functools.partial(init_state, config)).moments.mu
    labels = map_parameters(lambda _, info: optimizer.group_of(info), params)
    assert nnx.to_pure_dict(labels)["blocks"][0]["ffn"] == {
        "router": dict.fromkeys(["weight", "hidden", "log_noise"], "router"),
        "experts": dict.fromkeys(["gate", "up", "down"], "experts"),
        "shared": dict.fromkeys(["gate", "up", "down"], "rest"),
    }


@pytest.mark.parametrize(
    ("name", "rate", "clip"), [("router", 1e-1, 1e3), ("expert", 3e-2, 0.1), ("dense", 1e-2, 2.0)]
)
def test_each_group_is_optax_adamw_with_its_own_rate_and_clip(name, rate, clip):
    config = OptimizerConfig(
        learning_rate=1e-2,
        clip_norm=2.0,
        router=GroupConfig(learning_rate=1e-1, clip_norm=1e3),
        experts=GroupConfig(learning_rate=3e-2, clip_norm=0.1),
    )
    rng = np.random.default_rng(0)

    def random_param(role, scale, shape):
        values = scale * rng.normal(size=shape).astype("f")
        return nnx.Param(values, info=ParamInfo(role, (None,) * len(shape)))

    def random_tree(scale):
        return {
            role: [random_param(role, scale, shape) for shape in [(3, 4), (4,)]]
            for role in ("router", "expert", "dense")
        }

    params = random_tree(1)
    ours = optimizer.by_group(config, 0.5)
    moments = ours.init(params)
    adamw = optax.adamw(rate / 2, 0.9, 0.95, weight_decay=0.1, mask=[True, False])
    peer = optax.chain(optax.clip_by_global_norm(clip), adamw)
    expected = jax.tree.leaves(params[name])
    peer_state = peer.init(expected)
    for scale in (0.01, 5, 0.3):
        grads = random_tree(scale)
        updates, moments = ours.update(grads, moments, params)
        params = optax.apply_updates(params, updates)
        updates, peer_state = peer.update(jax.tree.leaves(grads[name]), peer_state, expected)
        expected = optax.apply_updates(expected, updates)
    assert_close(params[name], expected)


def test_the_rate_warms_up_and_decays():
    def factors(steps, **settings):
        return optimizer.learning_rate_factor(OptimizerConfig(**settings), steps, jnp.arange(steps))

    assert_close(factors(100)[:6], np.array([0.2, 0.4, 0.6, 0.8, 1, 1]))
    assert factors(100)[-1] == pytest.approx(0.1, abs=1e-3)
    assert_close(factors(5, decay="linear", final_rate_fraction=0), np.array([4, 4, 3, 2, 1]) / 4)
    assert factors(1).tolist() == [1]
    assert factors(3, decay="constant").tolist() == [1, 1, 1]
