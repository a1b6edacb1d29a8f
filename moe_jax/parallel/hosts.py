"""Joins the processes of a many-host run, and keeps them agreeing on when to start and stop."""

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from moe_jax.errors import LOST_PEER, InputError, RunError, first_line

_HEARTBEAT_SECONDS = 30
_FAREWELL_SECONDS = 3
_MESSAGE_BYTES = 2048
_BROKEN_LINK = ("connection", "socket closed", "heartbeat", "timed out", "remote process exit")


def _slurm_gpus() -> list[int] | None:
    """The GPUs that Slurm has bound to this task, or None if the node's tasks all see them all.

    JAX would take the one whose number is the task's rank on the node, which a bound task lacks.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not visible or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    count = len(visible.split(","))
    # Such as 2, a100:2, or cpu=8,gres/gpu=2. With --gpu-bind=none, more than those are visible.
    asked = re.search(r"gpu[^,]*?(\d+)(,|$)", os.environ.get("SLURM_TRES_PER_TASK", ""))
    per_task = os.environ.get("SLURM_GPUS_PER_TASK") or (asked[1] if asked else "")
    return list(range(count)) if count == 1 or per_task.rpartition(":")[2] == str(count) else None


def connect(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Starts `jax.distributed` from all three arguments, or with none from a Slurm job step.

    Must come before JAX first uses a device.
    """
    # JAX would listen on every interface, even when all processes are on this machine.
    on_loopback = coordinator is not None and coordinator.startswith(
        ("localhost:", "127.", "[::1]")
    )
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        local_device_ids=None if coordinator else _slurm_gpus(),
        cluster_detection_method="deactivate" if coordinator else "slurm",
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        coordinator_bind_address=coordinator if on_loopback else None,
    )
    counts = [len(jax.local_devices(process)) for process in range(jax.process_count())]
    if len(set(counts)) > 1:
        raise InputError(
            f"every process must see the same number of devices, but they see {counts}"
        )
    meet()


def disconnect() -> None:
    """Tells the other processes that this one is leaving, but does not wait long for them."""
    farewell = threading.Thread(target=jax.distributed.shutdown, daemon=True)
    farewell.start()
    farewell.join(_FAREWELL_SECONDS)


def explain(error: Exception) -> str:
    """A failed computation's cause in one line."""
    text = " ".join(str(error).split())
    if not any(name in text.lower() for name in ("gloo", "nccl", "coordination")):
        return first_line(error)
    text = text[-_MESSAGE_BYTES:]  # NCCL names the cause last.
    is_lost = jax.distributed.is_initialized() and any(s in text.lower() for s in _BROKEN_LINK)
    return f"{LOST_PEER} ({text})" if is_lost else text


def is_leader() -> bool:
    """Whether this is the process that writes the run's config and logs."""
    return jax.process_index() == 0


def _from_all(values: np.ndarray) -> np.ndarray:
    """[processes, ...] every process's values. All of them must call it, in the same order."""
    if jax.process_count() == 1:
        return values[None]
    return np.asarray(multihost_utils.process_allgather(values))


def largest(value: int) -> int:
    return int(_from_all(np.array(value, np.int32)).max())


def largest_later(values: Callable[[], Sequence[int]]) -> Callable[[], Sequence[int]]:
    """Starts to find each value's largest over all processes. The result waits for the answer.

    Work that is queued on the devices in between is not waited for.
    """
    if jax.process_count() == 1:
        return values
    mesh = jax.sharding.Mesh(jax.devices(), "device")
    own = np.tile(np.array(values(), np.int32), (jax.local_device_count(), 1))
    by_device = jax.make_array_from_process_local_data(NamedSharding(mesh, jax.P("device")), own)
    found = jax.jit(_largest_of_rows, out_shardings=NamedSharding(mesh, jax.P()))(by_device)
    return found.tolist


def _largest_of_rows(rows: jax.Array) -> jax.Array:
    return rows.max(0)


def meet() -> None:
    """Waits for all processes. CPU collectives give up after 30 s when a group first meets."""
    largest(0)


def same_everywhere(text: str) -> bool:
    digests = _from_all(np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8))
    return bool((digests == digests[0]).all())


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for every process at the block's end. If one failed in it, all do."""
    own: Exception | None = None
    try:
        yield
    except Exception as error:
        own = error
    message = (
        (first_line(own) if own else "")
        .encode(errors="replace")[:_MESSAGE_BYTES]
        .ljust(_MESSAGE_BYTES)
    )
    messages = _from_all(np.frombuffer(message, np.uint8))
    if own:
        raise own
    for process, row in enumerate(messages):
        if text := row.tobytes().decode(errors="replace").strip():
            raise RunError(f"process {process} stopped: {text}")
