"""Inference on simulated devices, against one device."""

import json

import jax
import numpy as np
import pytest
from helpers import assert_close, random_choices, random_model
from hypothesis import given
from hypothesis import strategies as st
from rig import ADMIN, TEXT, Rig
from servers import fetch, serving

import moe_jax
from moe_jax.checkpoints.loading import open_checkpoint
from moe_jax.config import Sampling
from moe_jax.errors import InputError
from moe_jax.experts.replicas import choose_slots
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence
from moe_jax.offload.loading import load_for_engine
from moe_jax.offload.usage import write_usage
from moe_jax.parallel.placement import place_experts, slots_of

MESH = "expert=2,model=2"
SHAPE = {"model.vocab_size": 300, "moe.num_experts": 6, "model.num_kv_heads": 4}
LOAD = np.array([[9, 1, 1, 5, 1, 1], [1, 1, 1, 1, 1, 30]])


@pytest.fixture(scope="module")
def model():
    return random_model(SHAPE | {"moe.num_shared_experts": 1})


@pytest.fixture(scope="module")
def folder(model, tokenizer_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    moe_jax.export(model, folder, tokenizer=str(tokenizer_folder))
    return folder


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    write_usage(folder, "model", [0, 1], LOAD)
    return folder


@pytest.mark.parametrize(
    ("dtype", "budget"),
    [(None, None), ("int4", None), (None, "60kB")],
    ids=["floats", "int4", "cache"],
)
def test_health_tenants_and_a_rollout_do_as_on_one_device(
    model, folder, profile, tmp_path, dtype, budget
):
    tenants = {"a": {"keys": ["a"], "barred": [3]}, "b": {"keys": ["b"]}}
    tuned = jax.tree.map(lambda leaf: leaf, model)
    down = tuned.blocks[1].ffn.experts.down
    down[...] = down[...].at[5].multiply(1.5)
    story = {}
    for mesh in (None, MESH):
        own = tmp_path / str(mesh)
        own.mkdir()
        settings = ADMIN | {"tenants": tenants, "state": own}
        rig = Rig(
            folder,
            budget and (budget if mesh else "1MB"),
            dtype,
            mesh,
            mesh and profile,
            **settings,
        )
        scores = [rig.scores((0, 1, 2))]
        rig.damage(0, np.nan)  # One with replicas.
        scores.append(rig.scores((0, 1, 2)))
        assert set(rig.ops.health.open) == {0}
        rig.store.reload(0)
        rig.start(tuned, own / "tuned")
        while rig.ops.rollout.state.status == "running":
            rig.now += 1000
            scores.append(rig.scores((0, 1, 2)))
        assert set(rig.store.versions) == {11}
        story[mesh] = [scores[0], scores[1], rig.scores((0, 1, 2))]
    assert_close(story[MESH], story[None], 1e-2 if dtype else 1e-5)
    assert not np.allclose(story[MESH][0], story[MESH][2], atol=1e-3)


def test_each_device_holds_only_its_part(model, folder, profile):
    generator = moe_jax.Generator(folder, mesh={"expert": 2, "model": 2}, profile=profile)
    block = generator.model.blocks[1]
    assert {shard.data.shape[0] for shard in block.ffn.experts.up[...].addressable_shards} == {2}
    assert (block.ffn.experts.slots[...] >= 0).sum(1).tolist() == [1, 1, 1, 1, 1, 3]
    assert block.mixer.queries[...].addressable_shards[0].data.shape == (16, 32)
    options = {"max_tokens": 9, "temperature": 1, "seed": 1}
    prompts = [TEXT * 3, "the cat", TEXT * 3 + [5]]
    assert generator.generate(prompts, **options) == moe_jax.Generator(folder).generate(
        prompts, **options
    )
    assert_close(generator.model([TEXT]).logits, model([TEXT]).logits, 1e-4)
    keys, _ = generator._idle.runner._states[0][0].paged
    assert keys.addressable_shards[0].data.shape[1] == 1
    with pytest.raises(InputError, match="spread over a mesh"):
        moe_jax.export(generator.model, profile / "copy")


def test_the_paths_of_a_gpu_on_a_mesh(as_on_gpu):
    model = random_model({"model.d_model": 48, "model.num_layers": 1})
    options = {"max_tokens": 5, "temperature": 1, "top_k": 9, "repetition_penalty": 2, "seed": 0}
    answers = []
    for mesh in (None, MESH):
        loaded = load_for_engine(open_checkpoint(model), mesh=mesh)
        sequence = Sequence(TEXT[:9], Sampling(**options), records_experts=True)
        with jax.set_mesh(jax.make_mesh((8,), ("other",))):  # The engine keeps to its own.
            list(Engine(loaded.model, cache_tokens=256, chunk=16, records=True).run([sequence]))
        answers.append((sequence.tokens, np.array(sequence.experts).tolist()))
    assert answers[0] == answers[1]


def test_the_commands(folder, profile, corpus_folder, command):
    evaluate = "evaluate", f"--model={folder}", f"--data={corpus_folder}", "--json", "--k=3"
    one, several = (json.loads(command(*evaluate, *more)[1]) for more in ([], ["--mesh=expert=3"]))
    assert several["loss"] == pytest.approx(one["loss"], 1e-5)

    plan = "plan", f"--model={folder}", f"--mesh={MESH}", f"--profile={profile}"
    placement = json.loads(command(*plan, "--json")[1])["placement"]
    assert [5 in experts for experts in placement[1]["experts"]].count(True) == 3
    assert sum(placement[1]["share_of_use"]) == pytest.approx(1)
    assert "× the mean" in command(*plan)[1]
    figures = [
        json.loads(command(*plan, "--json", *more)[1]) for more in ([], ["--expert_memory=13kB"])
    ]
    saved = figures[0]["serving_bytes_per_device"] - figures[1]["serving_bytes_per_device"]
    assert saved == 2 * figures[0]["expert_bytes"]  # Of four slots on each device, two are left.

    generate = "generate", f"--model={folder}", "--prompt=the"
    for mesh, cause in [
        ("4x2", "as in expert=4"),
        ("data=2", "no data axis"),
        ("expert=64", "sees 8"),
    ]:
        status, _, errors = command(*generate, f"--mesh={mesh}")
        assert (status, cause in errors) == (2, True)


@pytest.mark.long
def test_a_server_on_a_mesh(folder, profile, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    (expected,) = moe_jax.Generator(folder).generate(["the cat"], max_tokens=12)
    with serving(folder, f"--mesh={MESH}", f"--profile={profile}", "--max_batch=1") as server:
        body = json.dumps({"prompt": "the cat", "max_tokens": 12, "temperature": 0}).encode()
        _, answer = fetch(
            f"{server.url}/v1/completions", body, **{"Content-Type": "application/json"}
        )
    assert json.loads(answer)["choices"][0]["text"] == expected.text


@given(st.lists(st.integers(0, 99), min_size=1, max_size=40), st.integers(2, 9), st.booleans())
def test_every_expert_has_a_slot_and_no_device_has_one_twice(load, devices, has_profile):
    holds = place_experts(len(load), devices, np.array(load, float) if has_profile else None)
    assert set(holds[holds >= 0]) == set(range(len(load)))
    assert (slots_of(holds, len(load)) >= 0).sum() == (holds >= 0).sum()


def test_replicas_even_out_a_load_that_differs_from_the_profiles():
    experts = random_choices(2048, 8, 32, skew=0.8)
    load = np.bincount(experts.ravel(), minlength=32)
    holds = place_experts(32, 8, load * np.random.default_rng(0).lognormal(0, 0.3, 32))
    slots = np.asarray(choose_slots(slots_of(holds, 32), experts))
    np.testing.assert_array_equal(holds.ravel()[slots], experts)
    by_device = np.bincount(slots.ravel() // 5)
    assert by_device.max() < 1.1 * by_device.mean() < load.reshape(4, 8).sum(0).max()
