"""What libraries and a cluster report reaches the user."""

import sys

import pytest
from helpers import run

from moe_jax.parallel import hosts

NCCL = (
    "INTERNAL: NCCL operation ncclAllReduce(send_buffer) failed: unhandled system error.\n"
    "Last NCCL warning(error) log entry: 'Error while creating shared memory segment /dev/shm'"
)
PROGRAM = r"""
import logging, os
from moe_jax.cli.main import set_up_process
from moe_jax.cli.native_output import relay_native_output
set_up_process()
relay_native_output()
logging.getLogger("asyncio").error("Task exception was never retrieved")
logging.getLogger("absl").error("absl has a complaint")
os.write(1, b"[Gloo] Rank 0 is connected to 1 peer ranks. ")
os.write(1, b"Expected number of connected peer ranks is : 1\n")
os.write(1, b"node:7:7 [0] NCCL INFO Using network Socket\n")
"""


def test_errors_of_other_libraries_and_nccls_log_are_shown():
    result = run([sys.executable, "-c", PROGRAM])
    assert result.stdout == "node:7:7 [0] NCCL INFO Using network Socket\n"
    assert "never retrieved" in result.stderr
    assert "absl has a complaint" in result.stderr


def test_an_nccl_error_keeps_its_cause(monkeypatch):
    monkeypatch.setattr("jax.distributed.is_initialized", lambda: True)
    message = hosts.explain(RuntimeError(NCCL))
    assert ("shared memory segment" in message, "lost contact" in message) == (True, False)


@pytest.mark.parametrize(
    ("allocation", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "6,7", "SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=2"}, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [3]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "a100:1"}, [3]),
    ],
)
def test_a_slurm_task_takes_gpus_that_it_can_see(monkeypatch, allocation, expected):
    from jax._src.clusters import ClusterEnv

    def initialize(*address, local_device_ids, cluster_detection_method, **_):
        """Only JAX's own choice of devices, with no connection."""
        *_, devices = ClusterEnv.auto_detect_unset_distributed_params(
            *address, local_device_ids, cluster_detection_method, None
        )
        raise SystemExit(list(devices))

    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1"}
    slurm |= dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"), "4")
    slurm |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), "3")
    for name, value in (slurm | allocation).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("jax.distributed.initialize", initialize)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    with pytest.raises(SystemExit) as chosen:
        hosts.connect(None, None, None)
    assert chosen.value.code == expected
