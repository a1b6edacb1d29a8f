"""Revisions and offline use, on a cache laid out as transformers leaves it."""

import json
import os
import shutil
import sys

import pytest
from helpers import random_model, run

import moe_jax

OLD, NEW = "a" * 40, "b" * 40
PROGRAM = """
import json, sys, moe_jax
from moe_jax.training import train
for name in ("owner/model", "owner/model@v1", "owner/model@" + "a" * 40):
    print(moe_jax.load(name).moe.num_experts)
data = {"data.path": sys.argv[1], "data.seq_len": 16, "data.batch_size": 4}
train({"init_from": "owner/model@v1", "steps": 1, "eval_batches": 1} | data, "run")
moe_jax.load("owner/model@v2")
"""


@pytest.fixture
def offline(tmp_path, model_folder, tokenizer_folder):
    """The environment of a process that has two revisions of a model in its cache, and no hub."""
    repository = tmp_path / "hub" / "models--owner--model"
    shutil.copytree(model_folder, repository / "snapshots" / NEW)
    older = random_model({"model.vocab_size": 300, "moe.num_experts": 4, "model.num_layers": 1})
    moe_jax.export(older, repository / "snapshots" / OLD, tokenizer=str(tokenizer_folder))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(NEW)
    (repository / "refs" / "v1").write_text(OLD)
    return os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}


def test_revisions_load_offline_and_a_run_records_its_commit(offline, corpus_folder, tmp_path):
    result = run([sys.executable, "-c", PROGRAM, corpus_folder], env=offline, cwd=tmp_path)
    assert result.stdout.split() == ["8", "4", "4"], result.stderr
    assert json.loads((tmp_path / "run/config.json").read_text())["init_commit"] == OLD
    assert "InputError: owner/model@v2 is no folder" in result.stderr


def test_a_cache_without_the_files_that_transformers_skips(tmp_path, model_folder, monkeypatch):
    """huggingface_hub refuses a snapshot that lacks a file which its listing has."""
    import huggingface_hub

    def incomplete(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("the snapshot is incomplete")

    repository = tmp_path / "models--owner--model"
    shutil.copytree(model_folder, repository / "snapshots" / NEW)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(NEW)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", incomplete)
    assert moe_jax.load("owner/model").moe.num_experts == 8
