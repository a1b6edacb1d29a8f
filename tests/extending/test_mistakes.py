"""A user's own parts are either honoured or refused by name. None is silently ignored."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import TINY, assert_close, random_model, read_metrics

import moe_jax
from moe_jax.errors import InputError
from moe_jax.model.surgery import with_top_k
from moe_jax.routing import Controls
from moe_jax.routing.selection import spread

pytestmark = pytest.mark.usefixtures("own_registries")

X = np.random.default_rng(0).standard_normal((1, 24, 16), np.float32)


def layer_with(**members):
    moe_jax.register_router("own")(type("Own", (moe_jax.Router,), members))
    config = moe_jax.MoEConfig(d_model=16, d_expert=8, num_experts=6, top_k=3, router="own")
    return moe_jax.MoE(config, rngs=nnx.Rngs(0))


def setting(name, make):
    def __init__(self, config, *, rngs):
        moe_jax.Router.__init__(self, config, rngs=rngs)
        setattr(self, name, make(config))

    return __init__


def counting(self, x):
    self.count[...] += 1
    return moe_jax.Router.logits(self, x)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"loss": lambda self, decision: {}}, "Own.loss is never called; name it losses"),
        ({"losses": lambda self, decision: 1.0}, "must return a dict of scalars"),
        ({"choose": lambda self, logits, *_: jax.lax.top_k(logits, 2)}, "a gate for each expert"),
        ({"__init__": lambda self, config, *, rngs: None}, r"must call super\(\).__init__"),
        ({"__init__": setting("bias", lambda _: nnx.Param(jnp.ones(6)))}, "the selection bias"),
        ({"__init__": setting("offset", lambda _: jnp.ones(6))}, "wrap it in nnx.Param"),
        (
            {
                "__init__": setting("count", lambda _: nnx.Variable(jnp.zeros(()))),
                "logits": counting,
            },
            "make it in update_bias",
        ),
    ],
)
def test_a_routers_mistakes_are_named(members, message):
    with pytest.raises(ValueError, match=message):
        layer_with(**members)(X)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"activation": lambda self, up: up}, "a product for each of its inputs"),
        ({"inputs": "up", "activation": lambda self, up: up}, "must be a tuple"),
        ({"activation": lambda self, gate, up: jax.nn.softmax(up)}, "each hidden unit on its own"),
    ],
)
def test_a_forms_mistakes_are_named(members, message):
    moe_jax.register_expert("own")(type("Own", (moe_jax.Expert,), members))
    with pytest.raises(InputError, match=message):
        moe_jax.MoE(moe_jax.MoEConfig(d_model=4, expert="own"), rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "options",
    [
        {"controls": Controls(top_k=np.int32(1))},
        {"controls": Controls(forced=np.int32(4), allowed=np.arange(6) > 0)},
        {"key": jax.random.key(1)},
    ],
    ids=["a lower k", "a forced expert", "Gumbel noise"],
)
def test_choosing_through_the_base_class_changes_nothing(options):
    own = layer_with(choose=lambda self, *given: moe_jax.Router.choose(self, *given)).router
    own.config = dataclasses.replace(own.config, estimator="gumbel")
    plain = moe_jax.Router(own.config, rngs=nnx.Rngs(0))
    found, expected = (router(X, **options) for router in (own, plain))
    assert_close(spread(found.gates, found.experts, 6), spread(expected.gates, expected.experts, 6))


def test_a_forced_expert_that_a_router_gives_no_gate_gets_the_mean_one():
    gates = np.float32([[[0.2, 0.6, 0, 0, 0, 0]]])
    layer = layer_with(choose=lambda self, logits, *_: jnp.broadcast_to(gates, logits.shape))
    routing = layer.route(X, controls=Controls(forced=np.int32(5)))
    assert_close(spread(routing.gates, routing.experts, 6)[0, 0], np.array([2, 6, 0, 0, 0, 4]) / 10)


def test_a_router_is_built_again_for_another_k():
    def choose(self, logits, mask, training):
        return jnp.where(logits >= jnp.sort(logits)[..., -self.k, None], 1.0, 0)

    layer_with(__init__=setting("k", lambda config: config.top_k), choose=choose)
    model = with_top_k(random_model({"moe.router": "own"}), 4)
    assert (model([[1, 2, 3]]).routing.experts >= 0).all()


@pytest.fixture
def settings(corpus_folder):
    fields = {name: value for name, value in TINY.items() if name.startswith(("data.", "eval"))}
    return fields | {"steps": 1, "data.path": str(corpus_folder)}


def test_in_training_a_router_sees_the_runs_config_and_is_trained_whole(settings, tmp_path):
    layer_with(
        __init__=setting("scale", lambda _: nnx.Param(jnp.ones(()))),
        logits=lambda self, x: self.scale[...] * moe_jax.Router.logits(self, x),
        metrics=lambda self, decision: {"weight": self.config.z_weight},
    )
    model = random_model({"model.num_layers": 1})
    model.blocks[0].ffn.router = moe_jax.registry.ROUTERS["own"](model.moe, rngs=nnx.Rngs(0))
    chosen = settings | {"moe.z_weight": 0.25, "finetune.train": "routers"}
    moe_jax.train(chosen, tmp_path / "by hand", model=model)
    assert read_metrics(tmp_path / "by hand")[-1]["router_metrics"]["weight"] == 0.25
    assert moe_jax.load(tmp_path / "by hand", like=model).blocks[0].ffn.router.scale[...] != 1

    named = TINY | settings | {"moe.z_weight": 0.25, "moe.router": "own", "model.num_layers": 1}
    moe_jax.train(named, tmp_path / "named")
    assert read_metrics(tmp_path / "named")[-1]["router_metrics"]["weight"] == 0.25


def test_a_run_refuses_another_kind_of_optimizer(settings, tmp_path):
    model = random_model({"model.num_layers": 1})
    moe_jax.train(settings, tmp_path, model=model, optimizer=optax.adam(1e-3))
    with pytest.raises(InputError, match="another kind of optimizer"):
        moe_jax.train({"steps": 2}, tmp_path, optimizer=optax.lion(1e-3))


def test_a_private_setting_is_not_lost_in_saving(tmp_path):
    layer_with(__init__=setting("_scale", lambda _: 1.0))
    model = random_model({"moe.router": "own"})
    model.blocks[0].ffn.router._scale = 2.0
    moe_jax.save(model, tmp_path)
    with pytest.raises(InputError, match=r"router\._scale is 2\.0"):
        moe_jax.load(tmp_path)


def test_inference_refuses_what_it_would_compute_otherwise():
    class Leaky(moe_jax.MoE):
        def route(self, x, **options):
            return super().route(jnp.roll(x, -1, -2), **options)

    class Sharper(moe_jax.Transformer):
        def __call__(self, tokens, **options):
            return super().__call__(tokens, **options)

    leaky = random_model()
    leaky.blocks[0].ffn = Leaky(leaky.moe, rngs=nnx.Rngs(0))
    uneven = random_model()
    uneven.blocks[0].ffn = moe_jax.MoE(dataclasses.replace(uneven.moe, top_k=1), rngs=nnx.Rngs(0))
    for model, message in [
        (leaky, "Leaky looks at later tokens"),
        (uneven, "layer 0 has another top_k"),
        (Sharper(leaky.config, leaky.moe, rngs=nnx.Rngs(0)), "Sharper overrides __call__"),
    ]:
        with pytest.raises(InputError, match=message):
            moe_jax.Generator(model).generate(["a"])
