"""A resume keeps what the run has, takes what a cluster needs, and sees damage."""

import dataclasses
import json
import logging
import shutil
import sys

import numpy as np
import pytest
from helpers import TINY, assert_close, logged_losses, random_model

import moe_jax
from moe_jax.checkpoints.run_folder import RunFolder
from moe_jax.config import Config, DataConfig, MoEConfig, OptimizerConfig, chosen_fields
from moe_jax.errors import InputError
from moe_jax.training import train


@pytest.fixture(scope="module")
def settings(corpus_folder):
    return TINY | {"data.path": str(corpus_folder), "checkpoint_every": 1, "keep_checkpoints": 100}


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    train(settings, workdir := tmp_path_factory.mktemp("finished"))
    return workdir


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_field_that_is_left_out_keeps_its_stored_value(run, command):
    assert command("train", f"--workdir={run}", "--config.steps=7")[0] == 0
    train(Config(steps=8), run)
    assert RunFolder(run).checkpoints.steps() == list(range(1, 9))
    train(Config(steps=9, keep_checkpoints=3), run)  # The default's value, but chosen.
    assert RunFolder(run).checkpoints.steps() == [7, 8, 9]


def test_only_our_own_events_are_rewritten(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    names = "plugins/profile/1/host.xplane.pb", "events.out.tfevents.1.host.profile-empty"
    theirs = [run / "tensorboard" / name for name in names]
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    train({"steps": 7}, run)
    assert all(file.exists() for file in theirs)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 8))


def test_microbatches_may_change_and_the_log_says_so(run, finished, caplog):
    shutil.rmtree(run / "checkpoints/6")
    with caplog.at_level(logging.INFO, "moe_jax"):
        train({"optimizer.microbatches": 2}, run)
    assert "optimizer.microbatches=2 (was 1)" in caplog.text
    assert_close(logged_losses(run), logged_losses(finished), 1e-2)


@pytest.mark.parametrize("array", ["model.blocks.0.ffn.experts.up", "moments.nu.head"])
def test_one_flipped_bit_is_noticed(run, array):
    (chunk,) = (run / "checkpoints/6" / array).glob("0*")
    data = bytearray(chunk.read_bytes())
    data[len(data) // 2] ^= 1
    chunk.write_bytes(data)
    message = f"checkpoints/6: {array}/{chunk.name} does not match its checksum"
    with pytest.raises(InputError, match=message):
        train({"steps": 7}, run)
    if array.startswith("model"):
        with pytest.raises(InputError, match=message):
            moe_jax.load(run)


def test_a_run_that_is_copied_over_another_brings_its_own_experts(
    run, settings, corpus_folder, tmp_path
):
    def loss(**options):
        return moe_jax.evaluate(run, corpus_folder, **options).overall.loss

    old = loss(expert_memory="1MB")
    train(settings | {"seed": 1}, tmp_path / "retrained")
    shutil.copytree(tmp_path / "retrained", run, copy_function=shutil.copyfile, dirs_exist_ok=True)
    assert loss(expert_memory="1MB") == pytest.approx(loss(), 1e-6) != old


def test_a_folder_that_holds_something_else_is_refused_and_left_as_it_is(settings, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"is no run folder but has notes\.txt"):
        train(settings, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_config_object_is_taken_at_its_word(corpus_folder, tmp_path):
    moe_jax.export(random_model({"moe.top_k": 4, "model.num_layers": 1}), tmp_path / "model")
    data = DataConfig(path=str(corpus_folder), seq_len=16, batch_size=4)
    base = {"init_from": str(tmp_path / "model"), "steps": 1, "eval_batches": 1, "data": data}
    chosen = {"moe": MoEConfig(top_k=2), "optimizer": OptimizerConfig(learning_rate=4e-3)}
    for name, fields, expected in [("chosen", chosen, (2, 4e-3)), ("left", {}, (4, 5e-5))]:
        config = train(Config(**base, **fields), tmp_path / name).config
        assert (config.moe.top_k, config.optimizer.learning_rate) == expected


def test_generation_settings_survive_tuning_and_exporting(model_folder, corpus_folder, tmp_path):
    source = shutil.copytree(model_folder, tmp_path / "source")
    generation = {"do_sample": True, "temperature": 0.6, "eos_token_id": [0, 7]}
    (source / "generation_config.json").write_text(json.dumps(generation))
    data = {"data.path": str(corpus_folder), "data.seq_len": 16, "data.batch_size": 4}
    train({"init_from": str(source), "steps": 1, "eval_batches": 1} | data, tmp_path / "run")
    shutil.rmtree(source)
    moe_jax.export(tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text()) == generation


def test_a_run_scores_the_same_as_a_folder_in_memory_and_exported(run, tmp_path, command):
    text = "the cat 7 sat on mat 14\n" * 9
    (tmp_path / "a.txt").write_text(text)
    model = moe_jax.load(run)
    moe_jax.export(run, tmp_path / "out")

    tokens = np.frombuffer(text.encode(), np.uint8).astype(int)
    logits = np.float64(model(np.resize(tokens, (14, 16))).logits).reshape(-1, 256)
    log_probs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    expected = -log_probs[np.arange(len(tokens) - 1), tokens[1:]].mean()
    for source in (run, model, tmp_path / "out", moe_jax.load(tmp_path / "out")):
        result = moe_jax.evaluate(source, tmp_path / "a.txt")
        assert (result.overall.loss, result.window) == (pytest.approx(expected, 1e-5), 16)
    output = command("evaluate", f"--model={tmp_path / 'out'}", f"--data={tmp_path / 'a.txt'}")[1]
    assert "windows of up to 16 tokens" in output


def test_a_run_that_stopped_before_its_first_step_resumes_from_anywhere(
    settings, finished, corpus_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(corpus_folder)
    with monkeypatch.context() as patch:
        patch.setattr("moe_jax.training.loop._introduce", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            train(settings | {"data.path": "."}, tmp_path)
    monkeypatch.chdir(tmp_path)
    train({}, ".")
    assert logged_losses(tmp_path) == logged_losses(finished)


def test_a_copy_of_a_config_knows_what_was_chosen():
    config = dataclasses.replace(Config(keep_checkpoints=3), seed=0)
    assert chosen_fields(config) == {"keep_checkpoints": 3, "seed": 0}
