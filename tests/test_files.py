"""Results reach their folders, and locks hold, on awkward file systems too."""

import errno
import os
import signal
import sys
from pathlib import Path

import pytest
from helpers import TINY, start

from moe_jax import locks
from moe_jax.errors import Busy, RunError
from moe_jax.files import new_folder
from moe_jax.training import train


def test_a_mount_point_is_filled_from_within(tmp_path, monkeypatch):
    def rename(source, target):
        if not all(tmp_path in Path(path).parents for path in (source, target)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real_rename(source, target)

    real_rename = os.rename
    monkeypatch.setattr(os, "rename", rename)
    (tmp_path / "lost+found").mkdir()
    with new_folder(tmp_path) as folder:
        (folder / "result").write_text("done")
    assert sorted(os.listdir(tmp_path)) == ["lost+found", "result"]


def test_a_file_that_appears_meanwhile_costs_neither_itself_nor_the_result(tmp_path):
    def write(out, intruder):
        with new_folder(out) as folder:
            (folder / "result").write_text("ours")
            out.mkdir()
            (out / intruder).write_text("theirs")

    write(tmp_path / "a", ".DS_Store")
    assert (tmp_path / "a/result").read_text() == "ours"
    with pytest.raises(RunError, match="It is kept in ") as caught:
        write(tmp_path / "b", "result")
    kept = Path(str(caught.value).partition("It is kept in ")[2])
    assert [(f / "result").read_text() for f in (kept, tmp_path / "b")] == ["ours", "theirs"]


@pytest.mark.parametrize(
    "arguments",
    [
        "train --workdir=s3://bucket/run",
        "export --model={model} --out=s3://bucket/out",
        "profile --model={model} --data={data} --out=gs://bucket/out",
        "compress --model={model} --data={data} --keep_experts=4 --out=gs://bucket/out",
        "tenants --model={model} --data={data} --out=gs://bucket/out.json",
        "augment --model={model} --data={data} --out=gs://bucket/out",
    ],
)
def test_a_bucket_is_refused(
    arguments, model_folder, corpus_folder, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    status, _, errors = command(*arguments.format(model=model_folder, data=corpus_folder).split())
    assert (status, "is a URL" in errors, os.listdir()) == (2, True, [])


HOLDER = """
import errno, fcntl, pathlib, signal, sys
from moe_jax import locks
def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = no_flock
locks._LEASE_SECONDS = 1.5
with locks.locked(pathlib.Path(sys.argv[1]), sys.exit):
    print("held", flush=True)
    signal.pause()
"""


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.5)


@pytest.mark.usefixtures("no_flock")
def test_without_flock_a_lock_holds_until_its_process_is_killed(tmp_path):
    def refuse():
        raise Busy("taken")

    with start([sys.executable, "-c", HOLDER, tmp_path / "lock"]) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            with pytest.raises(Busy), locks.locked(tmp_path / "lock", refuse):
                pass
        finally:
            holder.kill()
    assert holder.returncode == -signal.SIGKILL
    with locks.locked(tmp_path / "lock", refuse):
        pass


@pytest.mark.usefixtures("no_flock")
def test_training_needs_no_flock(corpus_folder, tmp_path):
    assert train(TINY | {"data.path": str(corpus_folder)}, tmp_path).step == 6
