import os
import shutil

import numpy as np
import pytest
from helpers import TINY, assert_close, random_model
from hypothesis import given
from hypothesis import strategies as st

import moe_jax
from moe_jax.checkpoints.loading import open_checkpoint
from moe_jax.config import Sampling
from moe_jax.errors import InputError, RunError
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.steering import neutral_tables
from moe_jax.offload.history import History
from moe_jax.offload.loading import load_for_engine
from moe_jax.offload.residency import Residency, assign_tiers
from moe_jax.training import train

TEXT = np.random.default_rng(0).integers(0, 256, 99).tolist()
WIDE = {"model.d_model": 64, "moe.d_expert": 128, "model.num_layers": 4, "model.dense_layers": 1}
SLOT = 3 * 64 * 128 * 2 + 3 * 4096  # Three matrices, each with a block to align it.


@pytest.fixture(scope="module", params=["one by one", "fused"])
def folder(request, tmp_path_factory):
    changes = (
        {"moe.num_shared_experts": 1}
        if request.param == "one by one"
        else {"model.dense_layers": (), "model.logit_divisor": 2}
    )
    folder = tmp_path_factory.mktemp("wide")
    moe_jax.export(random_model(WIDE | changes), folder, dtype="bfloat16")
    return folder


def engine(folder, budget=None, steers=False):
    model, cache = load_for_engine(open_checkpoint(folder), None, budget)
    tables = neutral_tables(model) if steers else None
    return Engine(model, max_batch=3, cache_tokens=512, chunk=48, experts=cache, tables=tables)


def all_logits(running):
    sequences = [
        Sequence(TEXT[i : i + n], Sampling(max_tokens=12)) for i, n in enumerate([70, 1, 9])
    ]
    return np.array([sequence.logits for sequence in running.run(sequences)])


def test_every_budget_gives_the_very_same_logits(folder):
    expected = all_logits(engine(folder))
    for slots in (8, 13, 99):
        running = engine(folder, slots * SLOT)
        np.testing.assert_array_equal(all_logits(running), expected)
        assert (running.experts.counts.bytes_read > 0) == (slots < 99)


@pytest.mark.parametrize("folder", ["fused"], indirect=True)
def test_history_learns_is_kept_and_changes_no_answer(folder, tmp_path):
    def distance(predictor):
        running.experts.predictor = predictor
        list(running.run(Sequence([token], Sampling(max_tokens=100)) for token in range(6)))
        return predictor.distance

    running, file = engine(folder, 13 * SLOT), tmp_path / "history.npz"
    expected, history = all_logits(running), History(running.model, True, file)
    untrained = distance(history)
    assert not file.exists()
    distance(history)  # It has now seen 1,000 tokens.
    assert distance(History(running.model, False, file)) < 0.75 * untrained
    np.testing.assert_array_equal(all_logits(running), expected)
    with pytest.raises(InputError, match="of another model"):
        History(random_model(), False, file)


def test_the_pool_for_other_devices(folder, monkeypatch):
    monkeypatch.setattr("moe_jax.offload.cache.expert_backend", lambda *_: "xla")
    assert_close(all_logits(engine(folder, 9 * SLOT)), all_logits(engine(folder)))


def test_a_short_read_fails_only_the_sequences_that_need_it_until_it_is_mended(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    file, running = copy / "model.safetensors", engine(copy, 8 * SLOT)
    whole, expected = file.read_bytes(), all_logits(engine(folder))
    os.truncate(file, len(whole) // 2)
    with pytest.raises(RunError, match="it is shorter than it was"):
        all_logits(running)
    file.write_bytes(whole[::-1])
    with pytest.raises(RunError, match="it has been overwritten"):
        list(running.run([Sequence(TEXT, Sampling(max_tokens=1), scores_prompt=True)]))
    file.unlink()
    file.write_bytes(whole)
    np.testing.assert_array_equal(all_logits(running), expected)


@pytest.mark.parametrize("steers", [False, True])
def test_a_failed_expert_spares_the_other_sequences_of_its_batch(folder, monkeypatch, steers):
    def first_tokens(running):
        sequences = [Sequence([token], Sampling(max_tokens=1)) for token in range(30)]
        for sequence in sequences:
            running.add(sequence)
        while running.busy:
            running.step()
        return [sequence.generated for sequence in sequences]

    expected, running, read = (
        first_tokens(engine(folder)),
        engine(folder, 8 * SLOT, steers),
        os.preadv,
    )
    (span, *_) = running.experts._layouts[-1].spans
    monkeypatch.setattr(
        os, "preadv", lambda fd, into, at: 0 if at == span.start else read(fd, into, at)
    )
    last = moe_jax.load(folder)(np.arange(30)[:, None]).routing.experts[-1, :, 0]
    needs = (last == 7).any(1).tolist()
    assert 0 < sum(needs) < 30
    assert first_tokens(running) == [
        [] if need else tokens for need, tokens in zip(needs, expected, strict=True)
    ]


def test_the_commands_take_a_budget_and_a_profile(model_folder, corpus_folder, tmp_path, command):
    model, text = f"--model={model_folder}", [f"--data={corpus_folder}", "--max_tokens=300"]
    assert command("profile", model, *text, f"--out={tmp_path}", "--expert_memory=120kB")[0] == 0
    budget = ["--expert_memory=120kB", f"--profile={tmp_path}"]
    for flags in (["evaluate", model, *text, "--k=3", "--json"], ["generate", model, "--prompt=a"]):
        assert command(*flags, *budget)[:2] == (0, command(*flags)[1])

    status, _, errors = command("generate", model, "--prompt=a", "--expert_memory=1kB")
    least = errors.split("at least ")[1].split(",")[0]
    assert (status, command("generate", model, "--prompt=a", f"--expert_memory={least}")[0]) == (
        2,
        0,
    )


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_run_needs_no_export(tmp_path, dtype):
    train(TINY | {"steps": 1}, tmp_path)
    scores = [
        moe_jax.evaluate(tmp_path, __file__, max_tokens=50, dtype=dtype, expert_memory=budget)
        for budget in (None, "70kB")
    ]
    assert scores[0] == scores[1]


@given(st.lists(st.sets(st.integers(0, 23), min_size=1, max_size=3), max_size=40))
def test_no_slot_has_two_experts_and_the_pinned_stay(requests):
    cache = Residency(assign_tiers(np.arange(24.0).reshape(8, 3), 9))
    for keys in (np.array(sorted(keys)) for keys in requests):
        cache.note_use(keys)
        cache.admit(keys)
        assert sorted(cache.slot[cache.slot >= 0]) == list(range(9))
        assert (cache.slot[[*keys, 22, 23]] >= 0).all()


def test_old_use_is_forgotten():
    cache = Residency(assign_tiers(np.zeros((4, 1)), 2))

    def misses(*keys):
        return [(cache.note_use(key), len(cache.admit(np.array([key]))))[1] for key in keys]

    assert misses(1, 1, 1, 2, 3, 1) == [0, 0, 0, 1, 1, 0]
    for _ in range(300):
        cache.next_step()
    assert misses(3, 2, 3, 1) == [0, 1, 0, 1]


def test_auto_takes_what_is_free(tmp_path, monkeypatch):
    def cache_with(free):
        monkeypatch.setattr("moe_jax.parallel.memory.memory_available", lambda: free)
        return load_for_engine(open_checkpoint(tmp_path), expert_memory="auto").cache

    monkeypatch.setattr("moe_jax.offload.loading.working_bytes", lambda *_: 0)
    moe_jax.export(random_model({"moe.d_expert": 512}), tmp_path)
    whole = (tmp_path / "model.safetensors").stat().st_size
    assert cache_with(1.1 * whole) is None
    assert not cache_with(0.8 * whole).holds_all
    with pytest.raises(InputError, match="with its experts on disk"):
        cache_with(0.5 * whole)


def test_a_long_prompt_reads_each_expert_once(model_folder):
    model, cache = load_for_engine(open_checkpoint(model_folder), expert_memory="100kB")
    cache.predictor = None
    prompt = np.random.default_rng(0).integers(300, size=1500).tolist()
    list(Engine(model, experts=cache).run([Sequence(prompt, Sampling(max_tokens=1))]))
    assert cache.counts.uses - cache.counts.hits > 0
    assert cache.counts.uses <= 2 * 8
