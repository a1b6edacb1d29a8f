"""What commit c2a038b stored still opens, and gives what it gave then."""

import json
import math
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, logged_losses
from rig import ADMIN, Rig

import moe_jax
from moe_jax.analysis.sweeps import read_sweep
from moe_jax.analysis.trace import Trace
from moe_jax.offload.history import History
from moe_jax.operations.stand_ins import read_stand_ins
from moe_jax.training import train
from moe_jax.trees import named_leaves
from moe_jax.workflows.grid import make_cells
from moe_jax.workflows.sweep import run_sweep

TOLERANCE = 1e-3  # Another CPU rounds in another way. Other batches would change far more.


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("c2a038b.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("run", ["bytes", "tokens", "tuned"])
def test_a_run_resumes_on_its_own_batches_past_an_epoch(run, expected):
    first = train({"steps": 12}, run)
    assert_close(logged_losses(run), list(map(tuple, expected["losses"][run])), TOLERANCE)
    assert len(list(Path(run, "tensorboard").iterdir())) == 1
    assert train({}, run).last_record == first.last_record
    assert math.isfinite(moe_jax.evaluate(run, "plain", step=3).overall.loss)


def test_a_run_keeps_its_trained_length():
    assert moe_jax.evaluate("bytes", "plain").window == 16


def test_a_sweep_is_read_and_finished(expected):
    assert read_sweep("sweep").results.status[0] == "finished"
    grid = runpy.run_path("grid.py")
    run_sweep(make_cells(grid["get_config"](), grid["get_sweep"]()), "sweep")
    results = read_sweep("sweep").results
    assert results.validation_loss.tolist() == pytest.approx(expected["sweep"], TOLERANCE)
    assert results.held_out_text.nunique() == 1


def test_a_trace_and_a_usage_profile(expected):
    losses = np.concatenate([part.loss for part in Trace("profile/trace.parquet")])
    assert np.nanmean(losses) == pytest.approx(expected["profile_loss"], 1e-5)
    result = moe_jax.evaluate("model", "plain", seq_len=16, expert_memory="33kB", profile="profile")
    assert result.overall.loss == pytest.approx(expected["profile_loss"], 1e-5)


def test_a_compression_plan_and_its_model(expected):
    assert read_stand_ins(Path("smaller"), moe_jax.load("model")).tolist() == expected["stand_ins"]
    assert moe_jax.load("smaller").moe.num_experts == 3


def test_a_server_goes_on_in_mid_rollout_with_its_tenants(expected):
    tenants = {"tenant_embeddings": "tenants.json", "tenants": {"sums": {"keys": ["s"]}}}
    for _ in range(2):  # The first start rewrites the state.
        rig = Rig(Path("model"), state=Path("state"), **ADMIN, **tenants)
        state = rig.ops.rollout.state
        assert (state.status, state.done, state.stage) == ("running", 1, 1)
        assert_close(rig.scores((0, 1)), np.array(expected["scores"]), 1e-4)
    for _ in range(9):
        rig.now += 3600
        rig.scores((0, 1))
    assert rig.ops.rollout.state.status == "finished"


@pytest.mark.parametrize("budget", [None, "70kB"])
def test_a_server_goes_on_with_int8_experts(budget):
    with tarfile.open(Path(__file__).with_name("c2a038b_int8.tar.xz")) as archive:
        archive.extractall(filter="data")
    expected = np.array(json.loads(Path("int8/scores.json").read_text()))
    for _ in range(2):
        rig = Rig(Path("model"), budget, "int8", state=Path("int8"), **ADMIN)
        assert (rig.ops.rollout.state.done, rig.ops.rollout.state.stage) == (1, 1)
        assert_close(rig.scores(), expected, 2e-3)
    assert np.abs(Rig(Path("model"), budget, "int8").scores() - expected).max() > 0.05
    for _ in range(9):
        rig.now += 3600
        scores = rig.scores()
    assert rig.ops.rollout.state.status == "finished"
    assert len(list(Path("int8").glob("expert-*"))) == 2
    assert_close(Rig(Path("model"), budget, "int8", state=Path("int8")).scores(), scores)


def test_a_history_predictor():
    restored = History(moe_jax.load("model"), False, Path("state/history.npz"))
    with np.load("state/history.npz") as saved:
        for name, weights in named_leaves(restored._params).items():
            np.testing.assert_array_equal(weights, saved[name])
