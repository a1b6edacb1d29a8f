import json
import os
import sys

import pytest
from helpers import ROOT, TINY, run

from moe_jax.workflows.grid import make_cells
from moe_jax.workflows.sweep import run_sweep

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.long
def test_the_notebooks_run_at_a_small_size(model_folder, corpus_folder, tmp_path):
    grid = {"moe.balance_weight": [0, 0.1], "seed": [0, 1]}
    run_sweep(make_cells(TINY | {"data.path": str(corpus_folder)}, grid), tmp_path)
    small = {
        "NOTEBOOK_STEPS": "20",
        "NOTEBOOK_SWEEP": str(tmp_path),
        "NOTEBOOK_MODEL": str(model_folder),
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--nbmake",
        "-c",
        os.devnull,
        "-p",
        "no:cacheprovider",
        *NOTEBOOKS,
    ]
    result = run(command, env=os.environ | small | {"USE_TORCH": "0"})
    assert "3 passed" in result.stdout, result.stdout[-3000:]


def test_the_notebooks_show_their_figures():
    for file in NOTEBOOKS:
        outputs = [
            out
            for cell in json.loads(file.read_bytes())["cells"]
            for out in cell.get("outputs", ())
        ]
        assert any("image/png" in output.get("data", ()) for output in outputs), file
