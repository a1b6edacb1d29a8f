"""The drills that operators run, on real servers of a tiny model."""

import sys

import pytest
from helpers import ROOT, run


@pytest.mark.parametrize("name", ["health", "qos", "tenants", "rollout", "compress"])
@pytest.mark.long
def test_drill(name, model_folder):
    flags = [f"--only={name}", f"--model={model_folder}", "--scale=0.03", "--max_batch=4"]
    flags += ["--kv_memory=8MB", *["--expert_memory=150kB"] * (name == "compress")]
    result = run([sys.executable, ROOT / "scripts" / "drills" / "main.py", *flags])
    assert (result.returncode, result.stdout.count("ok: ") >= 4) == (0, True), result
