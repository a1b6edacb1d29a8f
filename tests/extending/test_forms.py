"""Expert forms, ours and a user's, against dense float64 on each path that computes experts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, random_choices, random_model, with_gradients

import moe_jax
from moe_jax.errors import InputError
from moe_jax.parallel import apply_experts_sharded, make_mesh
from moe_jax.registry import EXPERTS

pytestmark = pytest.mark.usefixtures("own_registries")

TEXT = "Any form of expert takes the same paths."


class Clamped(moe_jax.Expert):
    inputs = ("left", "right")
    has_biases = True

    def __init__(self, limit=0.8):
        self.limit = limit

    def activation(self, left, right):
        return jnp.tanh(left) * (jnp.clip(right, -self.limit, self.limit) + 1)


FORMULAS = {
    "geglu": lambda a, b: jax.nn.gelu(a, approximate=True) * b,
    "relu2": lambda a: jnp.maximum(a, 0) ** 2,
    "clamped": lambda a, b: jnp.tanh(a) * (jnp.clip(b, -0.8, 0.8) + 1),
}


@pytest.fixture(autouse=True)
def registered(own_registries):
    moe_jax.register_expert("clamped")(Clamped)


def case_and_reference(name):
    rng = np.random.default_rng(0)
    form = EXPERTS[name]()
    arrays = [0.3 * rng.normal(size=(4, *shape)) for shape in form.shapes(12, 20).values()]
    experts = random_choices(40, 2, 4)
    experts[::7, 1] = -1
    x, dy = rng.normal(size=(2, 40, 12))
    case = (moe_jax.ExpertParams(*arrays, form=form), x, experts, rng.uniform(size=(40, 2)), dy)

    def dense(params, x, experts, gates):
        def product(matrix, values, spec):
            bias = params.arrays[f"{matrix}_bias"][None] if form.has_biases else 0
            return jnp.einsum(spec, values, params.arrays[matrix]) + bias

        hidden = FORMULAS[name](*(product(matrix, x, "td,efd->tef") for matrix in form.inputs))
        weights = jnp.einsum("tk,tke->te", gates, jax.nn.one_hot(experts, 4))
        return jnp.einsum("te,ted->td", weights, product("down", hidden, "tef,edf->ted"))

    with jax.enable_x64():
        expected = jax.device_get(with_gradients(dense)(*case))
    return jax.tree.map(jnp.asarray, case), expected


@pytest.mark.parametrize(
    ("name", "backend"), [("geglu", "cpu"), ("geglu", "xla"), ("relu2", "xla"), ("clamped", "auto")]
)
def test_output_and_gradients(name, backend):
    case, expected = case_and_reference(name)
    layer = functools.partial(moe_jax.apply_experts, backend=backend)
    assert_close(with_gradients(layer)(*case), expected)


@pytest.mark.usefixtures("mosaic_on_cpu")
def test_mosaic_takes_any_form():
    (params, x, experts, gates, dy), expected = case_and_reference("clamped")
    layer = with_gradients(functools.partial(moe_jax.apply_experts, backend="mosaic"))
    low = jnp.bfloat16
    y, _ = layer(params.astype(low), x.astype(low), experts, gates, dy.astype(low))
    assert_close(y, expected[0], 2e-2)


def test_a_mesh_adds_each_bias_once():
    case, expected = case_and_reference("clamped")
    with jax.set_mesh(make_mesh(2, 2, 2)):
        assert_close(with_gradients(apply_experts_sharded)(*case), expected)


@pytest.mark.parametrize("name", ["clamped", "geglu"])
def test_a_form_is_saved_and_runs_in_the_engine_the_cache_and_int8(name, tmp_path):
    fields = {"moe.expert": name, "moe.num_shared_experts": 1, "model.num_layers": 3}
    fields |= {"model.dense_layers": (1,)}
    model = random_model(fields | ({"moe.expert_args.limit": 0.5} if name == "clamped" else {}))
    tokens = np.array([list(TEXT.encode())])
    log_probs = jax.nn.log_softmax(model(tokens).logits[0, :-1])
    expected = -float(log_probs[np.arange(len(TEXT) - 1), tokens[0, 1:]].mean())

    moe_jax.save(model, run := tmp_path / "run")
    (text := tmp_path / "text.txt").write_text(TEXT)
    for dtype, tolerance in [("float32", 1e-5), ("int8", 2e-2)]:
        budget = "150KB" if dtype == "float32" else None
        result = moe_jax.evaluate(run, text, dtype=dtype, expert_memory=budget)
        assert result.overall.loss == pytest.approx(expected, tolerance)
    with pytest.raises(InputError, match=f"expert={name}"):
        moe_jax.export(run, tmp_path / "out")
