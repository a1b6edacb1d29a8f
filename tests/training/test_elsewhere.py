"""Runs and data in a bucket, and metrics in a tracker. Both are stand-ins on this machine."""

import json
import os
import socket
import sys

import pytest
from helpers import (
    TINY,
    lines_logged,
    logged_losses,
    read_metrics,
    run,
    start,
    train_command,
    wait_until,
)

from moe_jax.checkpoints.run_folder import RunFolder
from moe_jax.training import train


@pytest.fixture
def bucket(tmp_path):
    """An emulator's bucket `ours`, and an environment that reaches only that emulator."""
    from gcp_storage_emulator.server import create_server
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import storage

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="ours")
    server.start()
    address = f"127.0.0.1:{port}"
    environment = {
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}"),
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        "NO_GCE_CHECK": "true",
        "CLOUDSDK_CONFIG": str(tmp_path),
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
    }
    own = {k: v for k, v in os.environ.items() if k != "GOOGLE_APPLICATION_CREDENTIALS"}
    options = {"api_endpoint": f"http://{address}"}
    client = storage.Client("none", AnonymousCredentials(), client_options=options)
    yield client.bucket("ours"), own | environment
    server.stop()


@pytest.mark.long
def test_a_killed_run_in_a_bucket_resumes_as_a_local_one_goes(bucket, corpus_folder, tmp_path):
    files, environment = bucket
    text = "".join(file.read_text() for file in sorted(corpus_folder.rglob("*.txt")))
    (tmp_path / "text.txt").write_text(text)
    files.blob("corpus/text.txt").upload_from_string(text)
    settings = {"steps": 12, "checkpoint_every": 4, "keep_checkpoints": 2}
    train(TINY | settings | {"data.path": tmp_path / "text.txt"}, tmp_path / "local")

    command = train_command("gs://ours/run", settings | {"data.path": "gs://ours/corpus"})
    process = start(command, env=environment, cwd=tmp_path)
    wait_until(lambda: list(files.list_blobs(prefix="run/checkpoints/8/")), process)
    process.kill()
    process.communicate()
    resumed = run(command, env=environment, cwd=tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming from step" in resumed.stderr
    files.blob("run/metrics.jsonl").download_to_filename(tmp_path / "metrics.jsonl")
    assert logged_losses(tmp_path) == logged_losses(tmp_path / "local")
    steps = {blob.name.split("/")[2] for blob in files.list_blobs(prefix="run/checkpoints/")}
    assert steps - {""} == {"8", "12"}
    assert not (tmp_path / "gs:").exists()

    generate = [sys.executable, "-m", "moe_jax", "generate", "--prompt=the", "--temperature=0"]
    ours, local = (
        run([*generate, f"--model={own}"], env=environment)
        for own in ("gs://ours/run", tmp_path / "local")
    )
    assert (ours.returncode, ours.stdout) == (0, local.stdout), ours.stderr
    refused = run(train_command("gs://ours/corpus", {}), env=environment)
    assert "gs://ours/corpus is no run folder but has text.txt" in refused.stderr


def test_a_callback_gets_each_logged_step(corpus_folder, tmp_path):
    seen = {}
    train(TINY | {"data.path": corpus_folder}, tmp_path, on_metrics=seen.__setitem__)
    for record in read_metrics(tmp_path):
        own = seen.pop(record["step"])
        assert (own["loss"], own["entropy/moe_layer_0"]) == (record["loss"], record["entropy"][0])
    assert not seen


def test_a_callback_that_fails_loses_no_step(corpus_folder, tmp_path):
    def fail(step, _):
        if step == 3:
            raise ConnectionError("the tracker is down")

    with pytest.raises(ConnectionError, match="the tracker is down"):
        train(TINY | {"data.path": corpus_folder}, tmp_path, on_metrics=fail)
    assert 3 <= RunFolder(tmp_path).checkpoints.latest() < 6


@pytest.mark.long
def test_weights_and_biases_gets_the_losses_offline(corpus_folder, tmp_path):
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(tmp_path),
        "WANDB_ERROR_REPORTING": "false",
    }
    command = [*train_command(tmp_path / "run", {"data.path": corpus_folder}), "--wandb=trial"]
    result = run(command, env=os.environ | offline)
    assert result.returncode == 0, result.stderr
    (journal,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert lines_logged(tmp_path / "run") == 6
    for record in read_metrics(tmp_path / "run"):
        assert repr(record["loss"])[:12].encode() in journal.read_bytes()
