"""Two real processes on loopback."""

import contextlib
import os
import signal
import socket

import pytest
from helpers import (
    assert_close,
    lines_logged,
    logged_losses,
    start,
    tiny_config,
    train_command,
    wait_until,
)

import moe_jax
from moe_jax.checkpoints.run_folder import RunFolder
from moe_jax.training import train

MESH = {"mesh.expert": 2, "mesh.model": 2}


@pytest.fixture
def settings(corpus_folder):
    return {
        "data.path": str(corpus_folder),
        "steps": 40,
        "checkpoint_every": 8,
        "optimizer.learning_rate": 1e-3,
    }


@contextlib.contextmanager
def pair(commands, slurm=False):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        processes = []
        for index, command in enumerate(commands):
            environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
            flags = [
                f"--coordinator=127.0.0.1:{port}",
                "--num_processes=2",
                f"--process_id={index}",
            ]
            if slurm:
                flags = []
                environment |= {
                    "SLURM_JOB_ID": "1",
                    "SLURM_STEP_NODELIST": "127.0.0.1",
                    **dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"), "2"),
                    **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(index)),
                    "JAX_COORDINATOR_PORT": str(port),
                    "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
                }
            processes.append(stack.enter_context(start(command + flags, env=environment)))
            stack.callback(processes[-1].kill)
        yield processes


@pytest.mark.long
def test_two_processes_match_one_through_kills_and_a_signal(settings, tmp_path):
    workdir = tmp_path / "two"
    commands = [train_command(workdir, settings | MESH)] * 2

    for victim, step in ((1, 10), (0, 18)):
        with pair(commands) as processes:
            wait_until(lambda step=step: lines_logged(workdir) >= step, processes[0])
            processes[victim].kill()
            survivor = processes[1 - victim]
            errors = survivor.communicate(timeout=120)[1]
        assert survivor.returncode != 0
        assert "lost contact with another process" in errors.splitlines()[-1]
        assert "Traceback" not in errors
        assert "stack trace" not in errors

    with pair(commands) as processes:
        wait_until(lambda: lines_logged(workdir) >= 26, processes[0])
        processes[1].terminate()
        assert [process.wait(120) for process in processes] == [128 + signal.SIGTERM] * 2
    assert RunFolder(workdir).checkpoints.latest() == lines_logged(workdir)

    # The last stretch is on another mesh, whose `data` axis is the one that spans the hosts.
    other = {"mesh.data": 2, "mesh.expert": 2, "mesh.shard_over_data": True}
    with pair([train_command(workdir, settings | other)] * 2, slurm=True) as processes:
        (summary, log), silence = (process.communicate(timeout=240) for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert (summary.startswith("Step 40"), "Resuming" in log, silence) == (True, True, ("", ""))

    train(tiny_config(settings), tmp_path / "one")
    assert_close(logged_losses(workdir), logged_losses(tmp_path / "one"))
    assert_close(moe_jax.load(workdir), moe_jax.load(tmp_path / "one"), 1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 1}, "different configs"), ({"data.path": "absent"}, "absent is no file or folder")],
)
def test_one_processs_mistake_stops_both_with_its_cause(settings, tmp_path, change, message):
    commands = [train_command(tmp_path, settings | MESH | own) for own in ({}, change)]
    with pair(commands) as processes:
        for process in processes:
            assert message in process.communicate(timeout=120)[1].splitlines()[-1]
            assert process.returncode in (1, 2)
