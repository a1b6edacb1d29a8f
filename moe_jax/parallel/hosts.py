"""Joins the processes of a many-host run, and keeps them agreeing on when to start and stop."""

import contextlib
import hashlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from moe_jax.errors import LOST_PEER, InputError, RunError, first_line

_HEARTBEAT_SECONDS = 30
_FAREWELL_SECONDS = 3
_MESSAGE_BYTES = 2048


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


def leave(status: int) -> NoReturn:
    """Ends this process after an error. A normal exit would wait for peers that may be gone."""
    farewell = threading.Thread(target=jax.distributed.shutdown, daemon=True)
    farewell.start()
    farewell.join(_FAREWELL_SECONDS)
    sys.stderr.flush()
    os._exit(status)


def explain(error: Exception) -> str:
    """A failed computation's cause in one line."""
    is_network = any(name in str(error).lower() for name in ("gloo", "nccl", "coordination"))
    if jax.distributed.is_initialized() and is_network:
        return LOST_PEER
    return first_line(error)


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
