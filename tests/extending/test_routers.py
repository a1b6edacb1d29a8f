"""A user's router, from the user's own file, through each command."""

import csv
import json
import runpy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, TINY, assert_close, random_model, read_metrics

import moe_jax
from moe_jax import registry
from moe_jax.errors import InputError
from moe_jax.routing import Controls

pytestmark = pytest.mark.usefixtures("own_registries")

EXAMPLES = ROOT / "experiments" / "routers"
X = np.random.default_rng(0).standard_normal((2, 12, 16), np.float32)
TEXT = "A router of one's own, and a text of a few words to try it on."


@pytest.fixture(autouse=True)
def examples(own_registries):
    for file in EXAMPLES.glob("*.py"):
        runpy.run_path(str(file))


def make_layer(router, **settings):
    sizes = {"d_model": 16, "d_expert": 8, "num_experts": 4, "top_k": 4, "noise_std": 0}
    return moe_jax.MoE(moe_jax.MoEConfig(router=router, **sizes | settings), rngs=nnx.Rngs(0))


def dense_output(layer, gates):
    """Every expert on every token in float64, weighted by gates [..., E]."""
    gate, up, down = (np.asarray(w, np.float64) for w in layer.experts.params)
    before = np.einsum("bsd,efd->bsef", X, gate)
    hidden = before / (1 + np.exp(-before)) * np.einsum("bsd,efd->bsef", X, up)
    return np.einsum("bsef,edf,bse->bsd", hidden, down, gates)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def flags(fields):
    return [f"--config.{name}={value}" for name, value in fields.items()]


def direct_loss(model):
    tokens = np.array([list(TEXT.encode())])
    log_probs = jax.nn.log_softmax(model(tokens).logits[0, :-1])
    return -float(log_probs[np.arange(len(TEXT) - 1), tokens[0, 1:]].mean())


def test_the_cosine_router_is_short_and_right():
    assert len((EXAMPLES / "cosine.py").read_text().splitlines()) < 20
    layer = make_layer("cosine", router_args={"scale": 3.0})
    weight = np.asarray(layer.router.weight[...], np.float64)
    lengths = np.linalg.norm(X, axis=-1)[..., None] * np.linalg.norm(weight, axis=0)
    assert_close(layer(X), dense_output(layer, softmax(3 * (X @ weight) / lengths)))


def test_relu_routing_gives_tokens_different_numbers_of_experts():
    layer = make_layer("relu")
    gates = np.maximum(X @ np.asarray(layer.router.weight[...], np.float64), 0)
    y, routing = layer.forward(X)
    chex.assert_shape(routing.experts, (2, 12, 4))
    assert_close(y, dense_output(layer, gates))
    assert len(set((gates > 0).sum(-1).flat)) > 2
    np.testing.assert_array_equal(routing.load, (gates > 0).sum((0, 1)))
    assert routing.metrics["experts_wanted"] == pytest.approx((gates > 0).sum(-1).mean())

    capped = make_layer("relu", top_k=1).forward(X)[1]
    assert capped.dropped == np.maximum((gates > 0).sum(-1) - 1, 0).sum() > 0
    barred = layer.forward(X, controls=Controls(allowed=jnp.arange(4) != 2))[0]
    assert_close(barred, dense_output(layer, gates * (np.arange(4) != 2)))


def test_expert_choice_fills_each_expert_in_training_and_ignores_padding():
    layer = make_layer("expert_choice", router_args={"per_token": 1})
    scores = softmax(X @ np.asarray(layer.router.weight[...], np.float64))
    mask = np.arange(12)[None] < np.array([[12], [8]])
    gates = np.zeros_like(scores)
    for row, length in enumerate(mask.sum(1)):
        for expert in range(4):
            best = np.argsort(-scores[row, :length, expert])[: length // 4]
            gates[row, best, expert] = scores[row, best, expert]
    assert_close(layer(X, mask=mask, key=jax.random.key(0)), dense_output(layer, gates))
    assert_close(layer(X), dense_output(layer, scores * (scores == scores.max(-1, keepdims=True))))


def test_a_plugin_trains_resumes_on_a_mesh_and_is_run_as_it_was_trained(
    command, corpus_folder, tmp_path
):
    run = tmp_path / "run"
    fields = TINY | {"data.path": corpus_folder, "steps": 2, "data.seq_len": 64, "moe.top_k": 6}
    fields |= {"moe.router": "relu", "moe.router_args.target": 1.5}
    plugin = f"--plugin={EXAMPLES / 'relu.py'}"
    del registry.ROUTERS.entries()["relu"]
    assert command("train", plugin, f"--workdir={run}", *flags(fields))[0] == 0
    more = flags({"steps": 3, "mesh.expert": 2})
    assert command("train", plugin, f"--workdir={run}", *more)[0] == 0
    stored = json.loads((run / "config.json").read_text())["config"]["moe"]
    assert stored["router_args"] == {"target": 1.5, "penalty": 1.0}
    last = read_metrics(run)[-1]
    assert last["step"] == 3
    assert last["router_losses"]["sparsity"] > 0
    assert last["router_metrics"]["experts_wanted"] >= last["experts_per_token"][0] > 1.5

    (text := tmp_path / "text.txt").write_text(TEXT)
    reading = (f"--model={run}", f"--data={text}")
    for options in ([], ["--backend=xla", "--expert_memory=1MB"]):
        result = json.loads(command("evaluate", plugin, *reading, "--json", *options)[1])
        assert result["loss"] == pytest.approx(direct_loss(moe_jax.load(run)), 1e-5)
    assert command("profile", plugin, *reading, f"--out={tmp_path / 'profile'}")[0] == 0
    assert "nan" not in (tmp_path / "profile" / "usage.json").read_text().lower()

    status, _, errors = command("export", plugin, f"--model={run}", f"--out={tmp_path / 'out'}")
    assert (status, "router=relu" in errors) == (2, True)
    status, _, errors = command("train", f"--workdir={run}", "--config.moe.router_args.target=3")
    assert (status, "moe.router_args.target" in errors) == (2, True)
    del registry.ROUTERS.entries()["relu"]
    status, _, errors = command("evaluate", *reading)
    assert (status, "the router 'relu' is not registered" in errors) == (2, True)


def test_arguments_are_axes_and_a_non_causal_loss_is_kept_apart(command, corpus_folder, tmp_path):
    @moe_jax.register_balance_loss("constant")
    def constant(decision, value=0.0):
        return jnp.float32(value)

    base = TINY | {"data.path": str(corpus_folder), "steps": 2, "moe.top_k": 4}
    base |= {"moe.router": "expert_choice", "moe.balance_loss": "constant"}
    base |= {"moe.balance_args.value": 7}
    grid = {"moe.router_args.per_token": [1, 2]}
    (file := tmp_path / "grid.py").write_text(
        f"def get_config(): return {base}\ndef get_sweep(): return {grid}"
    )
    status, _, errors = command("sweep", f"--workdir={tmp_path / 'sweep'}", f"--config={file}")
    assert status == 0, errors
    rows = list(csv.DictReader((tmp_path / "sweep" / "results.csv").read_text().splitlines()))
    assert [row["setting"] for row in rows] == ["per_token=1", "per_token=2"]
    assert [row["loss"] for row in rows] == ["", ""]
    assert all(
        float(row["validation_loss"]) < 6 < 2 * float(row["non_causal_loss"]) for row in rows
    )
    assert float(rows[0]["experts_per_token"]) == pytest.approx(1, abs=0.01)
    assert read_metrics(tmp_path / "sweep" / rows[0]["folder"])[-1]["balance_loss"] == 7


@pytest.mark.parametrize(("shift", "reach"), [(-1, "later tokens"), (1, "earlier tokens")])
def test_inference_refuses_a_router_that_looks_at_other_tokens(shift, reach, tmp_path):
    @moe_jax.register_router("peeking")
    class Peeking(moe_jax.Router):
        def logits(self, x):
            return super().logits(x + jnp.roll(x.at[..., -1, :].set(0), shift, -2))

    with pytest.raises(InputError, match=f"Peeking looks at {reach}"):
        moe_jax.Generator(random_model({"moe.router": "peeking"})).generate(["a"])
    if shift < 0:
        with pytest.raises(InputError, match="no loss would be causal"):
            moe_jax.train(TINY | {"moe.router": "peeking"}, tmp_path / "run")


def test_a_users_router_runs_beside_quantised_experts(tmp_path):
    moe_jax.register_router("own")(type("Own", (moe_jax.Router,), {"__module__": "mine"}))
    moe_jax.save(random_model({"moe.router": "own", "model.num_layers": 1}), tmp_path / "run")
    generator = moe_jax.Generator(tmp_path / "run", dtype="int8")
    assert len(generator.generate(["a"], max_tokens=2, ignore_eos=True)[0].tokens) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"router": "cosin"}, "'cosin' is not registered; the known ones are linear, mlp"),
        ({"router": "cosine", "router_args": {"scal": 1}}, "has no argument scal; it takes scale"),
        ({"router": "cosine", "router_args": {"scale": "big"}}, "not 'big'"),
    ],
)
def test_wrong_names_and_arguments_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        make_layer(**settings)


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(InputError, match="'linear' is already"):
        moe_jax.register_router("linear")(type("Router", (moe_jax.Router,), {"__module__": "mine"}))


def test_a_plugins_error_names_its_line(command, tmp_path):
    (file := tmp_path / "broken.py").write_text("import moe_jax\n1 / 0\n")
    status, _, errors = command("plan", f"--plugin={file}")
    assert (status, errors.count("\n")) == (2, 1)
    assert "broken.py line 2: ZeroDivisionError" in errors
