"""Reads from disk straight into a GPU's memory, through kvikio and NVIDIA's GPUDirect Storage."""

import errno
import importlib.util
import logging
import os
from typing import Any

import jax
import numpy as np

from moe_jax.errors import first_line
from moe_jax.offload.disk import Disk, HostBuffer, Span

log = logging.getLogger(__name__)

_CuPyArray = Any  # CuPy is optional.


class DeviceBuffer:
    """Bytes in a GPU's memory, as a `Target` of the disk's reads."""

    def __init__(self, size: int, device: jax.Device) -> None:
        import cupy

        self._number = device.local_hardware_id
        with cupy.cuda.Device(self._number):
            self._memory: _CuPyArray = cupy.empty(size, np.uint8)

    def fill(self, start: int, span: Span, descriptor: int) -> None:
        import cupy
        import kvikio

        # kvikio opens by name, and this name leads to the very file that the cache holds open.
        name = f"/proc/{os.getpid()}/fd/{descriptor}"
        with cupy.cuda.Device(self._number), kvikio.CuFile(name, "r") as file:
            memory = self._memory[start : start + span.needed]
            count = file.pread(memory, span.needed, span.start).get()
        if count != span.needed:
            raise OSError(errno.EIO, "it is shorter than it was", str(span.file))

    def read_back(self, start: int, size: int) -> np.ndarray:
        import cupy

        with cupy.cuda.Device(self._number):
            return self._memory[start : start + size].get()

    def as_array(self) -> jax.Array:
        """The same memory, without a copy."""
        import cupy

        with cupy.cuda.Device(self._number):
            return jax.dlpack.from_dlpack(self._memory)


def _check(disk: Disk, spans: list[Span], device: jax.Device) -> None:
    """Reads one expert both ways, and compares what JAX gets."""
    room = sum(span.room for span in spans)
    ordinary = HostBuffer.new(room)
    direct = DeviceBuffer(room, device)
    for target in (ordinary, direct):
        disk.read_now(spans, target)
    found = np.asarray(direct.as_array())
    start = 0
    for span in spans:
        if not np.array_equal(found[start:][: span.needed], ordinary.read_back(start, span.needed)):
            raise OSError("a test read came out wrong")
        start += span.room


def reads_directly(disk: Disk, spans: list[Span], device: jax.Device) -> bool:
    """Whether kvikio is installed, and reads those spans onto a GPU as an ordinary read does."""
    if not _is_gpu(device) or not importlib.util.find_spec("kvikio"):
        return False
    try:
        _check(disk, spans, device)
    except Exception as error:  # kvikio, CuPy and the driver each raise their own kinds.
        log.warning("Direct storage does not work, so reads go by the host: %s", first_line(error))
        return False
    log.info("Experts are read straight into GPU memory, with kvikio")
    return True


def _is_gpu(device: jax.Device) -> bool:
    return device.platform == "gpu"
