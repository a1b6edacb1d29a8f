"""`moe-jax train` as a real process that is killed, interrupted or short of disk."""

import shutil
import signal
import sys

import pytest
from helpers import lines_logged, logged_losses, run, start, train_command, wait_until

from moe_jax.checkpoints.run_folder import RunFolder

STEPS = 60


@pytest.fixture(scope="module")
def settings(corpus_folder):
    return {
        "data.path": corpus_folder,
        "steps": STEPS,
        "checkpoint_every": 7,
        "keep_checkpoints": 1,
        "model.vocab_size": 2048,
    }


@pytest.mark.long
def test_kills_signals_and_a_full_disk_change_no_logged_loss(settings, tmp_path):
    unbroken, workdir = tmp_path / "unbroken", tmp_path / "broken"
    result = run(train_command(unbroken, settings), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(text in result.stdout for text in ("Expert load", "layer 0", str(unbroken)))
    assert all(text in result.stderr for text in ("cpu backend", "tokens/s", "entropy"))
    command, checkpoints = train_command(workdir, settings), RunFolder(workdir).checkpoints

    def stop(number, when):
        with start(command) as process:
            wait_until(when, process)
            process.send_signal(number)
            errors = process.communicate(timeout=120)[1]
        assert "Traceback" not in errors
        return process.returncode

    # Between two checkpoints, and then in the middle of writing one.
    assert (
        stop(signal.SIGKILL, lambda: checkpoints.steps() and lines_logged(workdir) % 7 > 1)
        == -signal.SIGKILL
    )
    saved = checkpoints.steps()[-1]
    unfinished = f"{saved + 14}.unfinished*/*"
    stop(signal.SIGKILL, lambda: any(checkpoints.folder.glob(unfinished)))

    for number in (signal.SIGINT, signal.SIGTERM):
        target = lines_logged(workdir) + 1
        assert stop(number, lambda target=target: lines_logged(workdir) >= target) == 128 + number
        assert checkpoints.steps() == [lines_logged(workdir)]

    # A limit on file size fails writes as a full disk does. The logs fit under it.
    saved = checkpoints.steps()
    result = run([shutil.which("bash"), "-c", 'ulimit -f 48 && exec "$@"', "bash", *command])
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.endswith(f"too large. The checkpoint of step {saved[0]} is intact\n")
    assert checkpoints.steps() == saved

    assert run(command).returncode == 0
    assert logged_losses(workdir) == logged_losses(unbroken)
    assert [step for step, *_ in logged_losses(workdir)] == list(range(1, STEPS + 1))

    next(checkpoints.folder.glob("*/model.embedding/0*")).write_bytes(b"cut short")
    result = run([*command, f"--config.steps={STEPS + 1}"])
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert f"cannot read the checkpoint {checkpoints.folder}/{STEPS}" in result.stderr


def test_two_processes_cannot_share_a_folder(settings, tmp_path):
    command = train_command(tmp_path, settings | {"steps": 10**6, "checkpoint_every": 10**6})
    with start(command) as first:
        try:
            wait_until((tmp_path / "config.json").exists, first)
            second = run(command)
            assert first.poll() is None
        finally:
            first.kill()
    assert second.returncode == 2
    assert second.stderr == f"moe-jax: error: {tmp_path} is in use by another training process\n"


def test_ctrl_c_before_the_first_step_ends_the_process_at_once(settings, tmp_path):
    with start(train_command(tmp_path, settings | {"steps": 10**6})) as process:
        wait_until((tmp_path / "config.json").exists, process)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT)
    assert "Traceback" not in errors


def test_import_help_and_config_errors_load_no_jax():
    program = """
import sys, moe_jax
from moe_jax.cli.main import main
for sys.argv[1:] in (["train", "--help"], ["train", "--config.moe.top_k=99"]):
    try:
        main()
    except SystemExit as exit:
        print(exit.code, "jax" in sys.modules)
"""
    result = run([sys.executable, "-c", program])
    assert "--config.moe.top_k=2" in result.stdout
    assert result.stdout.endswith("0 False\n2 False\n")
