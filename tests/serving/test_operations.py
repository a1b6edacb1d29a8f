"""The policies in one process, on a clock that the test moves."""

import os
import shutil

import jax
import numpy as np
import pytest
from helpers import assert_close, random_model
from rig import ADMIN, Rig, reference

import moe_jax
from moe_jax.errors import InputError, RunError
from moe_jax.operations.embeddings import write_embeddings
from moe_jax.operations.settings import RolloutSettings
from moe_jax.operations.stand_ins import write_plan
from moe_jax.operations.trials import Evidence

BUDGETS = pytest.mark.parametrize("budget", [None, "140kB"])


def with_twins(change=lambda experts: None):
    """In layer 1, experts 0, 1 and 2 are the same."""
    model = random_model()
    experts = model.blocks[1].ffn.experts
    for weights in (experts.gate, experts.up, experts.down):
        weights[...] = weights[np.array([0, 0, 0, 3, 4, 5, 6, 7])]
    change(experts)
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    moe_jax.export(with_twins(), folder := tmp_path_factory.mktemp("twins"))
    return folder


@BUDGETS
def test_a_background_probe_finds_slight_damage_and_a_reload_mends_it(folder, budget):
    rig = Rig(folder, budget, tenants={"a": {"keys": ["a"], "reserved": {0: 4}}})
    assert_close(healthy := rig.scores(), reference(with_twins()), 1e-4)
    rig.damage(4, 1.05)
    assert not np.allclose(rig.scores(), healthy)
    for _ in range(17):
        rig.now += 0.11
        rig.ops.tick(rig.engine, 0)
    assert (+rig.ops.health.trips, rig.ops.health.open) == ({"probe": 1}, {})
    np.testing.assert_array_equal(rig.scores(), healthy)


@BUDGETS
def test_neighbours_stand_in_for_a_lost_expert_and_without_any_it_is_masked(folder, budget):
    rig = Rig(folder, budget)
    rig.lose(8)
    assert_close(rig.scores(), reference(with_twins()), 1e-4)
    assert set(rig.routed[0][1].flat) & {0, 1, 2} == {1, 2}
    rig.lose(5, 13)
    assert_close(rig.scores(), reference(with_twins(), allowed=np.arange(8) != 5), 1e-4)
    assert (sorted(rig.ops.health.open), rig.ops.can_serve[0]) == ([5, 8, 13], True)
    rig.lose(0, 1, 2, 3, 4, 6)
    rig.ops.tick(rig.engine, 0)
    assert not rig.ops.can_serve[0]


def test_reserved_and_barred_experts_hold_in_a_mixed_batch_beside_open_breakers(folder):
    tenants = {
        "a": {"keys": ["a"], "reserved": 7, "barred": [1, 3]},
        "b": {"keys": ["b"], "barred": [1, 2]},
    }
    rig = Rig(folder, tenants=tenants)
    assert_close(rig.scores((0, 1, 2))[:1], reference(with_twins()), 1e-4)
    rig.lose(8, 12)
    rig.scores((0, 1, 2))
    plain, a, b = rig.routed
    assert (a == 7).any(-1).all()
    assert [set(r.flat) & {1, 2, 3} for r in (plain, a, b)] == [{1, 2, 3}, {2}, {3}]
    assert not any({0, 4} & set(experts[1].flat) for experts in rig.routed)


def test_short_memory_turns_stand_ins_on_and_they_are_not_read(folder, tmp_path):
    stand_ins = np.array([[0, 1, 2, 3, 4, -1, 6, 7], [0, 0, 0, 3, 4, -1, 6, 7]])
    write_plan(tmp_path, with_twins(), stand_ins)
    rig = Rig(folder, "140kB", qos={"stand_ins": tmp_path})
    rig.readings = {"memory": 0.9}
    assert_close(rig.scores(), reference(with_twins(), allowed=np.arange(8) != 5), 1e-4)
    assert set(rig.routed[0][1].flat) <= {-1, 0, 3, 4, 6, 7}
    rig.readings, rig.now = {"memory": 0.5}, 20
    assert_close(rig.scores(), reference(with_twins()), 1e-4)


def scaled(factors):
    def change(experts):
        experts.down[...] *= np.float32([factors.get(e, 1) for e in range(8)])[:, None, None]

    return with_twins(change)


@BUDGETS
def test_a_rollout_blends_by_stage_and_survives_a_restart(folder, tmp_path, budget):
    rig = Rig(folder, budget, state=tmp_path, **ADMIN)
    rig.start(scaled({3: 2, 4: 3}), tmp_path / "new")
    stages = []
    for stage in range(5):
        with jax.no_tracing(0 < stage < 4):
            stages.append((rig.scores(), rig.scores(lot=0.3)))
        rig.now += 3600
    alphas = [{3: 1.1}, {3: 1.4}, {3: 1.7}, {3: 2}, {3: 2, 4: 1.2}]
    others = [{}, {}, {3: 1.7}, {3: 2}, {3: 2}]
    for got, *factors in zip(stages, alphas, others, strict=True):
        assert_close(got, tuple(reference(scaled(f)) for f in factors), 1e-4)

    shutil.rmtree(tmp_path / "new")
    rig = Rig(folder, budget, state=tmp_path, **ADMIN)
    for _ in range(5):
        rig.scores()
        rig.now += 3600
    assert (rig.ops.rollout.state.status, +rig.ops.health.trips) == ("finished", {})
    without_admin = Rig(folder, budget, state=tmp_path)
    assert_close(without_admin.scores(), reference(scaled({3: 2, 4: 3})), 1e-4)


@BUDGETS
def test_a_bad_second_expert_takes_the_first_back_too(folder, tmp_path, budget):
    limits = ADMIN | {"rollout": ADMIN["rollout"] | {"max_kl": 0.05}}
    rig = Rig(folder, budget, state=tmp_path, **limits)
    old = rig.scores()
    rig.start(scaled({3: 1.01, 4: 100}), tmp_path / "new")
    for _ in range(8):
        rig.scores()
        rig.now += 3600
    assert "rolled back: with the new expert 4 of layer 1, its mean KL" in rig.ops.rollout.summary()
    np.testing.assert_array_equal(rig.scores(), old)
    rig.start(scaled({3: np.nan}), tmp_path / "nan")
    assert (rig.ops.rollout.state.status, list(tmp_path.glob("*.bin"))) == ("rolled back", [])


@BUDGETS
def test_int4_experts_are_mended_and_rolled_out(folder, tmp_path, budget):
    def halve(experts):
        experts.down[...] = experts.down[...].at[3].multiply(0.5)

    rig = Rig(folder, budget, "int4", state=tmp_path, **ADMIN)
    before = rig.scores()
    rig.store.put(4, rig.store.read(5))
    rig.ops.health.check(4)
    np.testing.assert_array_equal(rig.scores(), before)
    assert rig.ops.health.reloads == 1

    rig.start(with_twins(halve), tmp_path / "new")
    assert [key for key, _ in rig.ops.rollout.state.experts] == [11]
    for _ in range(20):
        rig.now += 1000
        after = rig.scores()
    assert rig.ops.rollout.state.status == "finished"
    np.testing.assert_array_equal(after, Rig(tmp_path / "new", None, "int4").scores())
    assert not np.allclose(after, before)
    with pytest.raises(InputError, match="of another model or --dtype"):
        Rig(folder, state=tmp_path)

    rig.start(with_twins(), tmp_path / "original")
    for _ in range(20):
        rig.now += 1000
        after = rig.scores()
    np.testing.assert_array_equal(after, before)
    assert not rig.store.versions
    assert Rig(folder, state=tmp_path).ops.rollout.state.status == "none"


def test_an_expert_of_a_deep_model_with_dense_layers_is_replaced_in_its_own_layer(tmp_path):
    model = random_model({"model.num_layers": 6, "model.dense_layers": (0, 4)})
    moe_jax.export(model, tmp_path)
    rig, down = Rig(tmp_path, health={"probe_seconds": 99}), model.blocks[5].ffn.experts.down
    before = rig.scores()
    rig.damage(3 * 8 + 2, 1.5)
    down[...] = down[...].at[2].multiply(1.5)
    assert_close(rig.scores(), reference(model), 1e-4)
    assert not np.allclose(rig.scores(), before, 1e-3)


def test_candidates_and_states_that_do_not_fit_are_refused(folder, tmp_path):
    rig, rerouted = Rig(folder, state=tmp_path, **ADMIN), scaled({3: 2})
    rerouted.blocks[0].ffn.router.weight[...] *= 2
    cases = {
        "router.weight": rerouted,
        "very experts": with_twins(),
        "top_k=3": random_model({"moe.top_k": 3}),
    }
    for number, (message, model) in enumerate(cases.items()):
        with pytest.raises(InputError, match=message):
            rig.start(model, tmp_path / str(number))
    rig.start(scaled({3: 2}), tmp_path / "new")
    with pytest.raises(InputError, match="of another model"):
        Rig(tmp_path / "0", state=tmp_path)
    next(tmp_path.glob("*.bin")).write_bytes(b"")
    with pytest.raises(InputError, match="missing or damaged"):
        Rig(folder, state=tmp_path)


@BUDGETS
@pytest.mark.parametrize("cure", ["a mended file", "a rollout"])
def test_an_expert_that_is_bad_from_the_start_is_out_until_it_is_cured(
    folder, tmp_path, budget, cure
):
    moe_jax.export(scaled({3: np.nan}), tmp_path / "bad")
    rig = Rig(tmp_path / "bad", budget, state=tmp_path, **ADMIN)
    assert list(rig.ops.health.open) == [11]
    assert np.isfinite(rig.scores()).all()
    if cure == "a rollout":
        rig.start(with_twins(), tmp_path / "good")
    else:
        (tmp_path / "bad" / "model.safetensors").unlink()
        shutil.copy(folder / "model.safetensors", tmp_path / "bad")
        rig.now += 10
    assert_close(rig.scores(), reference(with_twins()), 1e-4)


def test_without_health_a_non_finite_output_fails_its_request(folder):
    rig = Rig(folder, health={"enabled": False})
    rig.damage(11, np.nan)
    with pytest.raises(RunError, match="not finite"):
        rig.scores()


def test_a_failed_read_fails_its_request_even_if_a_probe_then_reads_it(folder, monkeypatch):
    rig, read = Rig(folder, "140kB", health={"batches": 1}), os.preadv
    rig.store.reload(11)
    failing = [rig.store.loaded.cache._layouts[11].spans[0].start] * 2  # It tries twice.
    rig.store.loaded.cache.predictor = None
    rig.ops.health._probe_at = np.inf

    def read_or_fail(descriptor, into, at):
        return 0 * failing.pop() if at in failing else read(descriptor, into, at)

    monkeypatch.setattr(os, "preadv", read_or_fail)
    with pytest.raises(RunError, match="shorter than it was"):
        rig.scores()
    assert_close(rig.scores(), reference(with_twins()), 1e-4)


def test_a_failing_disk_delays_an_install_but_no_rollback(folder, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    rig = Rig(folder, state=tmp_path, **ADMIN)
    old = rig.scores()
    rig.start(scaled({3: 2}), tmp_path / "first")
    rig.ops.rollout.candidate[1].down[:] = np.nan
    with monkeypatch.context() as patch:
        patch.setattr("moe_jax.operations.rollout.replacing", fail)
        patch.setattr(rig.ops.rollout, "trial", None)  # Real steps are watched too.
        rig.scores()
        np.testing.assert_array_equal(rig.scores(), old)
    rig.now += 5
    rig.scores()
    assert "not finite" in (tmp_path / "rollout.json").read_text()

    rig.start(scaled({3: 2}), tmp_path / "second")
    with monkeypatch.context() as patch:
        patch.setattr(rig.store, "put", fail)
        for _ in range(6):
            rig.scores()
            rig.now += 3600
        assert "waits for the disk" in rig.ops.rollout.summary()
    assert_close(rig.scores(), reference(scaled({3: 2})), 1e-4)


def test_latency_fails_a_stage_only_beyond_its_noise():
    times = np.random.default_rng(0).lognormal(0, 0.3, (20, 300, 2))
    objections = [
        [
            Evidence(seconds=(pairs * [1, rise]).tolist()).objection(RolloutSettings(), True)
            for pairs in times
        ]
        for rise in (1, 1.6)
    ]
    assert (any(objections[0]), all(objections[1])) == (False, True)


def test_new_experts_are_not_mixed_into_a_later_fine_tune(folder, tmp_path, caplog):
    rig = Rig(folder, state=tmp_path, **ADMIN)
    rig.start(scaled({3: 2}), tmp_path / "first")
    for _ in range(6):
        rig.scores()
        rig.now += 3600
    caplog.clear()
    Rig(folder, state=tmp_path)
    assert "in the checkpoint's place: expert 3 of layer 1" in caplog.text

    for number, factors in enumerate([{3: 5}, {4: 5}]):
        moe_jax.export(scaled(factors), later := tmp_path / f"later{number}")
        with pytest.raises(InputError, match="would replace expert 3 of layer 1"):
            Rig(later, state=tmp_path)
    moe_jax.export(scaled({3: 2, 4: 5}), tmp_path / "has_it")
    rig = Rig(tmp_path / "has_it", state=tmp_path)
    assert_close(rig.scores(), reference(scaled({3: 2, 4: 5})), 1e-4)


def test_an_expert_that_is_stored_as_zeros_is_served_so_and_reported(tmp_path, caplog):
    moe_jax.export(scaled({3: 0}), tmp_path)
    rig = Rig(tmp_path, health={"batches": 1})
    for _ in range(3):
        assert_close(rig.scores(), reference(scaled({3: 0})), 1e-4)
    assert 3 in rig.routed[0][1]
    assert "only zeros, and are served so: expert 3 of layer 1" in caplog.text
    rig.damage(12, 0)
    rig.ops.health.check(12)
    assert rig.ops.health.trips.total() == 1


def test_files_that_were_made_for_another_model_of_the_same_shape_are_refused(folder, tmp_path):
    other = with_twins()
    other.blocks[0].ffn.router.weight[...] *= 2
    write_embeddings(tmp_path / "tenants.json", other, "other", {"a": np.ones(32)})
    write_plan(tmp_path, other, np.tile(np.arange(8), (2, 1)))
    tenants = {"tenant_embeddings": tmp_path / "tenants.json", "tenants": {"a": {"keys": ["a"]}}}
    for settings in (tenants, {"qos": {"stand_ins": tmp_path}}):
        with pytest.raises(InputError, match="made for another model"):
            Rig(folder, **settings)
