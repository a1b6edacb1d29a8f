import json
import math
import shutil
import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, logged_losses, read_metrics, tiny_config

import moe_jax
from moe_jax.checkpoints.run_folder import RunFolder
from moe_jax.data import load_tokenizer, open_corpus
from moe_jax.errors import InputError, RunError
from moe_jax.training import program, stepping, train
from moe_jax.training.step import train_step


@pytest.fixture(scope="module")
def settings(corpus_folder):
    return {
        "data.path": str(corpus_folder),
        "steps": 12,
        "checkpoint_every": 4,
        "keep_checkpoints": 2,
        "eval_every": 6,
        "eval_batches": 50,
        "optimizer.learning_rate": 0.02,
        "moe.bias_rate": 0.001,
        "moe.capacity_factor": 1.0,
    }


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished") / "rate[1] é"
    assert train(tiny_config(settings), workdir).step == 12
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_a_run_learns_and_logs(finished):
    records = read_metrics(finished)
    assert [r["step"] for r in records] == list(range(1, 13))
    assert [r["step"] for r in records if "validation_loss" in r] == [6, 12]
    assert records[0]["loss"] == pytest.approx(math.log(256), abs=0.5)
    assert records[-1]["loss"] < 3.5
    assert set(records[-1]["grad_norm"]) == {"router", "experts", "rest"}
    assert 0 < records[-1]["dropped"][0] < sum(records[-1]["load"][0])
    assert RunFolder(finished).checkpoints.steps() == [8, 12]


def test_stored_names_are_those_of_format_2(finished):
    """Changing one takes a new version and a migration."""
    block = """mixer.queries mixer.keys mixer.values mixer.out mixer_norm.scale
        ffn_norm.scale ffn.experts.gate ffn.experts.up ffn.experts.down
        ffn.router.weight ffn.router.log_noise"""
    params = ["embedding", "head", "norm.scale", *(f"blocks.0.{name}" for name in block.split())]
    expected = {
        f"{part}.{name}" for part in ("model", "moments.mu", "moments.nu") for name in params
    }
    expected |= {
        "model.blocks.0.ffn.router.bias",
        "moments.count",
        "step",
        "skipped",
        "skipped_in_a_row",
    }
    assert {file.parent.name for file in finished.glob("checkpoints/12/*/.zarray")} == expected
    assert json.loads((finished / "config.json").read_text())["moe_jax_run_version"] == 2


def test_tensorboard_reads_the_same_curves(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(finished / "tensorboard")).Reload()
    records = read_metrics(finished)
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [
        (r["step"], r["loss"]) for r in records
    ]
    assert events.Scalars("entropy/moe_layer_0")[-1].value == records[-1]["entropy"][0]


def test_the_loaded_model_has_the_logged_validation_loss(finished, settings):
    model, corpus = (
        moe_jax.load(finished),
        open_corpus(tiny_config(settings).data, load_tokenizer("bytes")),
    )
    losses = {}
    for domain in corpus.domains:
        tokens = np.int32(corpus.tokens[domain.boundary : domain.end])
        rows = np.resize(tokens[:-1], (math.ceil((len(tokens) - 1) / 16), 16))
        log_probs = np.asarray(jax.nn.log_softmax(model(rows).logits)).reshape(-1, 256)
        losses[domain.name] = -log_probs[np.arange(len(tokens) - 1), tokens[1:]]
    last = read_metrics(finished)[-1]
    assert_close(last["domain_loss"], {name: values.mean() for name, values in losses.items()})
    assert_close(last["validation_loss"], np.concatenate(list(losses.values())).mean())


def test_load_takes_a_dtype_and_a_step(finished, tmp_path):
    narrow, early = moe_jax.load(finished, dtype="bfloat16"), moe_jax.load(finished, step=8)
    ffn = narrow.blocks[0].ffn
    chex.assert_type([ffn.experts.gate[...], narrow.embedding[...]], jnp.bfloat16)
    chex.assert_type([ffn.router.weight[...], ffn.router.bias[...]], jnp.float32)
    assert_close(narrow.embedding[...], moe_jax.load(finished).embedding[...], 2**-8)
    assert not np.allclose(early.embedding[...], narrow.embedding[...].astype("f"), atol=1e-2)
    chex.assert_shape(narrow([[1, 2, 3]]).logits, (1, 3, 256))
    with pytest.raises(InputError, match=r"no checkpoint of step 5; it has \[8, 12\]"):
        moe_jax.load(finished, step=5)
    with pytest.raises(InputError, match="is no run folder or Hugging Face model"):
        moe_jax.load(tmp_path)


def test_seven_steps_and_five_equal_twelve_across_an_epochs_end(
    finished, settings, tmp_path, monkeypatch
):
    config = tiny_config(settings)
    corpus = open_corpus(config.data, load_tokenizer("bytes"))
    assert 7 < sum(d.boundary - d.start for d in corpus.domains) / (8 * 16) < 11

    def interrupt(self, step, record):
        if step == 7:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(stepping.Progress, "update", interrupt)
    first = train(config, tmp_path)
    assert (first.step, first.signal) == (7, signal.SIGINT)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "loss": 9.0}\n{"step": 9, "lo')
    train(config, tmp_path)
    assert logged_losses(tmp_path) == logged_losses(finished)
    chex.assert_trees_all_equal(moe_jax.load(tmp_path), moe_jax.load(finished))


def test_a_finished_run_stays_as_it_is_until_steps_is_raised(
    copy, settings, corpus_folder, tmp_path
):
    before = read_metrics(copy)
    assert train(tiny_config(settings), copy).last_record == before[-1]
    moved = str(shutil.copytree(corpus_folder, tmp_path / "moved"))
    train(tiny_config(settings | {"steps": 15, "log_every": 7, "data.path": moved}), copy)
    after = read_metrics(copy)
    assert (after[:12], [r["step"] for r in after[12:]]) == (before, [14, 15])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moe.top_k": 3}, "has moe.top_k=2, not 3"),
        ({"seed": 1}, "has seed=0, not 1"),
        ({"optimizer.router.clip_norm": 2}, "optimizer.router.clip_norm=None, not 2.0"),
        ({"data.exclude": ("1.txt",)}, "has data.exclude="),
        ({"steps": 10}, "at step 12, so steps cannot be lower"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_and_changes_nothing(copy, settings, change, message):
    def contents():
        return {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(InputError, match=message):
        train(tiny_config(settings | change), copy)
    assert contents() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"corpus_digest": "0"}, "data.path has changed"),
        ({"moe_jax_run_version": 99}, "newer moe-jax"),
    ],
)
def test_other_text_or_a_newer_format_is_refused(copy, settings, change, message):
    file = copy / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        train(tiny_config(settings), copy)


def test_a_log_without_checkpoints_is_protected_too(copy, settings):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(InputError, match="has seed=0, not 1"):
        train(tiny_config(settings | {"seed": 1}), copy)
    assert len(read_metrics(copy)) == 12


def test_the_corpus_cannot_be_its_own_run_folder(settings):
    with pytest.raises(InputError, match="is no run folder but has sums"):
        train(tiny_config(settings), settings["data.path"])


def test_another_programs_folder_is_left_alone(tmp_path, settings):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    with pytest.raises(InputError, match=r"is no run folder but has config\.json"):
        train(tiny_config(settings), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_divergence_stops_the_run_with_a_good_checkpoint(tmp_path, settings, monkeypatch):
    def failing_from_step_4(config, state, batch, *others):
        tokens = jnp.where(state.step >= 3, 10**6, batch.tokens)  # These embed as NaN.
        return train_step(config, state, batch._replace(tokens=tokens), *others)

    monkeypatch.setattr(program, "train_step", failing_from_step_4)
    with pytest.raises(RunError, match=r"step 8: 5 steps in a row .* step 2 is intact"):
        train(tiny_config(settings | {"checkpoint_every": 2, "keep_checkpoints": 1}), tmp_path)
    last = read_metrics(tmp_path)[-1]
    assert (last["step"], last["loss"], last["skipped_steps"]) == (8, None, 5)
    chex.assert_tree_all_finite(moe_jax.load(tmp_path))


def test_a_dense_bfloat16_model_with_a_tied_head_and_a_tokenizer(
    tmp_path, settings, tokenizer_folder
):
    changes = {
        "model.dense_layers": (0,),
        "model.dtype": "bfloat16",
        "model.tie_embeddings": True,
        "data.tokenizer": str(tokenizer_folder),
    }
    train(tiny_config(settings | changes), tmp_path)
    records, tokenizer = read_metrics(tmp_path), load_tokenizer(str(tmp_path / "tokenizer"))
    assert records[-1]["loss"] < records[0]["loss"] - 1
    model = moe_jax.load(tmp_path)

    hidden = model.norm(model.blocks[0](model.embedding[...][None, :3]).x)
    chex.assert_shape(model.embedding[...], (tokenizer.vocab_size, 16))
    assert_close(model([[0, 1, 2]]).logits, hidden @ model.embedding[...].T)


def test_a_model_too_large_for_the_machine_is_refused(tmp_path, settings):
    with pytest.raises(InputError, match="GB to train on each device"):
        train(tiny_config(settings | {"model.d_model": 2**20}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
