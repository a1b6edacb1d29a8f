import csv
import signal
import sys

import jax
import numpy as np
import pytest
import scipy.stats
from helpers import ROOT, TINY, lines_logged, logged_losses, read_metrics, start, wait_until

from moe_jax import Config
from moe_jax.analysis.sweep_report import findings
from moe_jax.analysis.sweeps import compare, least_clear_difference, read_sweep
from moe_jax.cli.config_flags import read_config_file
from moe_jax.cli.user_files import call_config_file
from moe_jax.data import Batch
from moe_jax.errors import InputError
from moe_jax.parallel import make_mesh
from moe_jax.training import train
from moe_jax.training.program import Program
from moe_jax.training.step import init_state, train_step
from moe_jax.workflows.grid import make_cells
from moe_jax.workflows.sweep import run_sweep

ODD = '=1+1 <script>alert("$噪声$")</script>'
RATES = {
    "plain": {},
    ODD: {"moe.noise_std": 0, "moe.balance_weight": 0.1, "optimizer.learning_rate": 0.02},
    "explodes": {"optimizer.learning_rate": 1e30},
}


def sweep_file(folder, base, grid):
    file = folder / "grid.py"
    file.write_text(f"def get_config(): return {base!r}\ndef get_sweep(): return {grid!r}", "utf-8")
    return file


@pytest.fixture
def base(corpus_folder):
    return TINY | {"data.path": str(corpus_folder), "steps": 8}


def test_a_sweep_by_index_and_whole(base, tmp_path, command, open_page):
    root, grid = tmp_path / "sweep", {"rate": RATES, "seed": [3, 4]}
    flags = ["sweep", f"--workdir={root}", f"--config={sweep_file(tmp_path, base, grid)}"]
    assert command(*flags, "--cell=4")[0] == 0
    assert read_sweep(root).results.status.tolist() == ["pending"] * 4 + ["finished", "pending"]
    (first,) = root.glob("cells/*/metrics.jsonl")
    logged = first.read_bytes()

    status, output, _ = command(*flags)
    assert (status, "4 finished, 2 diverged" in output, first.read_bytes()) == (0, True, logged)
    rows = list(csv.DictReader((root / "results.csv").read_text("utf-8").splitlines()))
    assert [row["rate"] for row in rows[:3]] == ["plain", f"'{ODD}", "explodes"]
    assert [row["status"] for row in rows] == ["finished", "finished", "diverged"] * 2

    train(base | RATES[ODD] | {"seed": 4}, tmp_path / "alone")
    assert logged_losses(first.parent) == logged_losses(tmp_path / "alone")
    assert float(rows[4]["validation_loss"]) == read_metrics(first.parent)[-1]["validation_loss"]

    plain, odd = ([float(rows[i + j]["validation_loss"]) for j in (0, 3)] for i in (0, 1))
    found, interval = (
        compare(read_sweep(root)).loc[ODD],
        scipy.stats.ttest_rel(odd, plain).confidence_interval(),
    )
    assert (found["mean"], found["std"]) == pytest.approx((np.mean(odd), np.std(odd, ddof=1)))
    assert (found.difference - found.margin, found.difference + found.margin) == pytest.approx(
        interval
    )

    status, _, errors = command(*flags, "--config.moe.top_k=3", "--cell=0")
    assert (status, "moe.top_k=2, not 3" in errors) == (2, True)
    assert ODD in open_page(root / "report.html", images=2)


def test_equal_settings_are_seldom_told_apart():
    tables = np.random.default_rng(0).normal(size=(400, 14, 3))
    unit = least_clear_difference(tables[0]) / interaction(tables[0])
    alarms = [np.ptp(table.mean(1)) > unit * interaction(table) for table in tables]
    assert 0.02 < np.mean(alarms) < 0.08


def interaction(table):
    return np.std(table - table.mean(0) - table.mean(1)[:, None])


def test_knobs_share_one_compile_and_act_as_constants_would():
    knobs = {"seed": 5, "moe.noise_std": 0.7, "moe.noise_decay": 0.5, "moe.balance_weight": 0.3}
    knobs |= {"optimizer.learning_rate": 0.02, "optimizer.router.learning_rate": 0.1}
    tokens = np.random.default_rng(0).integers(0, 256, (8, 17), np.int32)

    def losses(state, step, batch):
        for _ in range(3):
            state, totals, _ = step(state, batch)
            yield float(totals.loss)

    def through_a_program(fields):
        program = Program(Config.from_dict(TINY | fields), make_mesh())
        batch = program.batch(lambda row: Batch(tokens[row], np.int32(16)), 0, 8)
        return list(losses(program.init(), program.step, batch))

    through_a_program({"moe.noise_std": 0})
    with jax.no_tracing():
        shared = through_a_program(knobs)
    config = Config.from_dict(TINY | knobs)
    init, step = (jax.jit(f, static_argnums=0) for f in (init_state, train_step))
    own = losses(init(config), lambda *args: step(config, *args), Batch(tokens, np.full(8, 16)))
    assert shared == pytest.approx(list(own), 1e-5)


@pytest.mark.long
def test_a_killed_cell_resumes(base, tmp_path, command):
    base |= {"steps": 60, "checkpoint_every": 5}
    flags = [
        "sweep",
        f"--workdir={tmp_path / 'a'}",
        f"--config={sweep_file(tmp_path, base, {'seed': [0, 1]})}",
    ]
    cell = tmp_path / "a" / "cells" / "seed=0"
    with start([sys.executable, "-m", "moe_jax", *flags]) as process:
        wait_until(lambda: lines_logged(cell) >= 7, process)
        process.send_signal(signal.SIGSTOP)
        try:
            assert (
                command(*flags)[0] == 0
            )  # It leaves that cell to its process, and does the other.
        finally:
            process.kill()
    assert read_sweep(tmp_path / "a").results.status.tolist() == ["unfinished", "finished"]
    assert "2 finished" in command(*flags)[1]
    train(base, tmp_path / "b")
    assert logged_losses(cell) == logged_losses(tmp_path / "b")


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"moe.topk": [1]}, "did you mean moe.top_k"),
        ({"moe.top_k": 2}, "must be a list of values"),
        ({"moe.top_k": [1, 1]}, "has a value twice"),
        ({"moe.top_k": [99]}, r"cell moe.top_k=99,seed=0: moe.top_k \(99\) is above"),
        ({"moe.top_k": [1], "k": {"two": {"moe": {"top_k": 2}}}}, "both set moe.top_k"),
        ({"steps": [1]}, "varies steps, so a flag cannot"),
        ({"seed": range(200), "log_every": range(1, 200)}, "the limit is 10,000"),
    ],
)
def test_a_bad_grid_is_refused(grid, message):
    with pytest.raises(InputError, match=message):
        make_cells({}, grid, {"steps": 5})


def test_labels_never_share_or_leave_a_folder():
    names = [
        c.name
        for c in make_cells({}, {"x": {label: {} for label in ["a", "A", "../a", "é", "è" * 300]}})
    ]
    assert len({name.lower() for name in names}) == 5
    assert all("/" not in name and len(name) < 200 for name in names)


@pytest.mark.parametrize(
    "name", ["noise_decay", "top_k", "balance", "optimizer_groups", "gpu_grid"]
)
def test_the_shipped_sweeps_have_three_seeds_of_distinct_cells(name):
    file = str(ROOT / "experiments" / f"{name}.py")
    cells = make_cells(read_config_file(file), call_config_file(file, "get_sweep"))
    assert len({cell.seed for cell in cells}) >= 3
    assert len({Config.from_dict(cell.fields) for cell in cells}) == len(cells) > 12


def test_a_cell_of_the_gpu_grid_runs_when_shrunk(base, tmp_path, command):
    small = base | {"data.tokenizer": "bytes", "steps": 2}
    flags = (f"--config.{name}={value}" for name, value in small.items())
    file = ROOT / "experiments" / "gpu_grid.py"
    status, output, _ = command(
        "sweep", f"--workdir={tmp_path}", f"--config={file}", "--cell=215", *flags
    )
    assert (status, "215 pending, 1 finished" in output) == (0, True)


def test_cells_of_any_batch_size_are_scored_on_the_same_text(base, tmp_path):
    still = base | {"steps": 1, "optimizer.learning_rate": 1e-12}
    run_sweep(make_cells(still, {"data.batch_size": [2, 8], "seed": [0, 1]}), tmp_path)
    sweep = read_sweep(tmp_path)
    assert compare(sweep).difference.iloc[1] == pytest.approx(0, abs=1e-5)
    assert findings(sweep)[-1].startswith("Within the variation between seeds")
