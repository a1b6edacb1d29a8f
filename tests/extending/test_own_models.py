"""Models that a user builds in Python: their own modules, mixers, optimizers and families."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import TINY, assert_close, logged_losses, random_model, read_metrics, tiny_config

import moe_jax
from moe_jax.checkpoints.families import family
from moe_jax.config import Sampling
from moe_jax.errors import InputError
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence
from moe_jax.model import Mixer, layer_specs
from moe_jax.model.mixers import StateSpec
from moe_jax.registry import FAMILIES

TOKENS = np.random.default_rng(0).integers(0, 256, (1, 30))


class Doubled(moe_jax.MoE):
    def combine(self, x, routing, **options):
        y, routing = super().combine(x, routing, **options)
        return 2 * y, routing


def with_doubled_block():
    model = random_model({"model.num_layers": 1})
    model.blocks[0].ffn = Doubled(model.moe, rngs=nnx.Rngs(1))
    return model


def log_probs(model, tokens):
    every = jax.nn.log_softmax(model([tokens]).logits[0, :-1])
    return np.asarray(every)[np.arange(len(tokens) - 1), tokens[1:]]


@pytest.fixture
def settings(corpus_folder):
    own = {k: v for k, v in TINY.items() if not k.startswith(("model.", "moe."))}
    return own | {"data.path": str(corpus_folder), "steps": 2}


def test_the_engine_runs_the_modules_that_it_is_given_and_they_can_be_saved(tmp_path):
    model = with_doubled_block()
    tokens = TOKENS[0].tolist()
    sequence = Sequence(tokens, Sampling(max_tokens=0), True)
    list(Engine(moe_jax.Generator(model).model, cache_tokens=128, chunk=16).run([sequence]))
    assert_close(np.array(sequence.prompt_log_probs), log_probs(model, tokens))

    moe_jax.save(model, run := tmp_path / "run")
    with pytest.raises(InputError, match=r"blocks.0.ffn is a Doubled.*like=model"):
        moe_jax.load(run)
    loaded = moe_jax.load(run, like=jax.eval_shape(with_doubled_block))
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits, 0)
    with pytest.raises(InputError, match="is a Doubled, and export takes only"):
        moe_jax.export(model, tmp_path / "out")


def test_an_override_that_no_block_would_call_is_refused():
    class Ignored(moe_jax.MoE):
        def __call__(self, x, **options):
            return 2 * super().__call__(x, **options)

    model = random_model({"model.num_layers": 1})
    model.blocks[0].ffn = Ignored(model.moe, rngs=nnx.Rngs(1))
    with pytest.raises(InputError, match="Ignored overrides __call__"):
        model(TOKENS)


def test_train_takes_a_model_and_an_optimizer_and_resumes_with_them(settings, tmp_path):
    model = with_doubled_block()
    before = jax.tree.map(np.array, model)
    own = {"model": model, "optimizer": optax.contrib.muon(0.01)}
    moe_jax.train(settings | {"steps": 4}, tmp_path / "whole", **own)
    assert_close(model, before, 0)
    moe_jax.train(settings, run := tmp_path / "resumed", **own)
    with pytest.raises(InputError, match="needs its optimizer again"):
        moe_jax.train({"steps": 4}, run, model=model)
    with pytest.raises(InputError, match="needs its model again"):
        moe_jax.train({"steps": 4}, run, optimizer=own["optimizer"])
    moe_jax.train({"steps": 4}, run, **own)
    assert logged_losses(run)[-1] == logged_losses(tmp_path / "whole")[-1]


def test_the_given_optimizer_is_all_that_moves_the_weights(settings, tmp_path):
    model = random_model({"model.num_layers": 1})
    moe_jax.train(settings | {"steps": 1}, tmp_path, model=model, optimizer=optax.sgd(0.5))
    moved = optax.tree.norm(optax.tree.sub(*map(jax.tree.leaves, (moe_jax.load(tmp_path), model))))
    gradient = np.linalg.norm(list(read_metrics(tmp_path)[0]["grad_norm"].values()))
    assert moved == pytest.approx(0.5 * gradient, 1e-4)
    with pytest.raises(InputError, match=r"optimizer\.learning_rate would have no effect"):
        moe_jax.train({"optimizer.learning_rate": 1}, tmp_path / "x", optimizer=optax.sgd(1))


class RunningMean(Mixer):
    """The mean of the tokens so far, from a recurrent sum."""

    state_spec = StateSpec(per_sequence=((16,),))

    def __call__(self, x):
        return jnp.cumsum(x, 1) / (1 + jnp.arange(x.shape[1]))[None, :, None]

    def extend(self, x, state, places):
        (sums,) = state.read_recurrent(places)
        rows = places.sequences
        sees = jnp.tril(rows[:, None] == rows[None]).astype(x.dtype)
        in_run = places.runs.tokens(len(rows)).astype(x.dtype)
        y = (in_run @ sums + sees @ x[0]) / (1 + places.positions[:, None])
        added = in_run.T @ x[0]
        return y[None], state.write_recurrent(places, sums + added)


class RunningMeanSpec:
    def build(self, backend, rngs):
        return RunningMean()


def test_a_recurrent_mixer_survives_chunks_preemption_and_steps_that_are_run_twice(monkeypatch):
    config = tiny_config({"model.num_layers": 2})
    first, second = layer_specs(config.model, config.moe)
    layers = [dataclasses.replace(first, mixer=RunningMeanSpec()), second]
    model = moe_jax.Transformer(config.model, config.moe, rngs=nnx.Rngs(0), layers=layers)
    monkeypatch.setattr("moe_jax.inference.scheduler.TURN_TOKENS", 2)
    engine = Engine(model, max_batch=2, cache_tokens=1024, chunk=8)
    sequences = [
        Sequence(TOKENS[0, i : i + 11].tolist(), Sampling(max_tokens=14), True, group=i)
        for i in range(3)
    ]
    list(engine.run(sequences, lambda runner, batch: runner.run(batch)))
    assert engine.scheduler.preemptions
    for sequence in sequences:
        assert_close(sequence.logits, model([sequence.tokens]).logits[0, -2], 1e-4)


@pytest.mark.usefixtures("own_registries")
def test_a_family_reads_and_writes_a_model_that_no_other_can(tmp_path):
    model = random_model({"moe.scores": "sigmoid", "moe.expert": "relu2"})
    with pytest.raises(InputError, match="no family"):
        moe_jax.export(model, tmp_path / "out")

    @moe_jax.register_family("mine")
    class Mine(moe_jax.Family):
        architecture = "MineForCausalLM"
        keys = FAMILIES["mixtral"].keys
        fixed = FAMILIES["mixtral"].fixed | {"moe.scores": "sigmoid", "moe.expert": "relu2"}
        tensors = family.any_of(
            family.DECODER_TENSORS,
            family.router_tensor("moe.router"),
            family.in_layers({"ffn.experts.up": "moe.{expert}.in", "ffn.experts.down": "moe.out"}),
        )

    out = tmp_path / "out"
    assert moe_jax.export(model, out) == "mine"
    assert json.loads((out / "config.json").read_text())["architectures"] == ["MineForCausalLM"]
    stored = pytest.importorskip("safetensors.numpy").load_file(out / "model.safetensors")
    assert_close(stored["model.layers.1.moe.3.in"], model.blocks[1].ffn.experts.up[3], 0)
    assert_close(moe_jax.load(out)(TOKENS).logits, model(TOKENS).logits)
