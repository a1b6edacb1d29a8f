"""How hard the machine is pressed. Each reading has the name and unit of its limit in `[qos]`."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable

import jax
import psutil
import pynvml

from moe_jax.limits import memory_left_in_container, memory_limit

log = logging.getLogger(__name__)

Sensors = Callable[[], dict[str, float]]

_LANE_KB_PER_SECOND = {1: 250e3, 2: 500e3, 3: 985e3, 4: 1969e3, 5: 3938e3, 6: 7563e3}


def host_sensors() -> Sensors:
    """The share in use of the memory that the model leaves. A large model alone is no pressure."""

    @functools.cache
    def room() -> int:
        """Taken at the first reading, once the server is ready."""
        own = psutil.Process().memory_info()
        return max(1, memory_limit() - own.rss + getattr(own, "shared", 0))

    def read() -> dict[str, float]:
        left = min(psutil.virtual_memory().available, memory_left_in_container())
        return {"memory": min(1, max(0, 1 - left / room()))}

    return read


def _nvml_handle(number: int) -> object:
    """NVML counts all of a machine's GPUs, and JAX only the visible ones."""
    pynvml.nvmlInit()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = visible.split(",")[number].strip() if visible else str(number)
    if name.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(name))
    return pynvml.nvmlDeviceGetHandleByUUID(name)


def gpu_sensors(device: jax.Device) -> Sensors:
    """None is of memory: a GPU's is all allocated at the start, and only the KV cache fills up."""
    try:
        handle = _nvml_handle(device.local_hardware_id)
    except pynvml.NVMLError as error:
        log.warning("QoS has no temperature or PCIe readings, since NVML says: %s", error)
        handle = None

    def read() -> dict[str, float]:
        readings: dict[str, float] = {}
        if handle is None:
            return readings
        with contextlib.suppress(pynvml.NVMLError):  # A virtual GPU lacks some counters.
            readings["temperature"] = pynvml.nvmlDeviceGetTemperature(
                handle, pynvml.NVML_TEMPERATURE_GPU
            )
            generation = min(pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle), 6)
            limit = _LANE_KB_PER_SECOND[generation] * pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle)
            received = pynvml.nvmlDeviceGetPcieThroughput(handle, pynvml.NVML_PCIE_UTIL_RX_BYTES)
            readings["pcie"] = received / limit
        return readings

    return read


def default_sensors(kv_memory_use: Callable[[], float]) -> Sensors:
    """`kv_memory_use` gives the share of the KV cache's budget that is in use."""
    device = jax.local_devices()[0]
    read_device = gpu_sensors(device) if device.platform == "gpu" else host_sensors()

    def read() -> dict[str, float]:
        readings = read_device()
        return readings | {"memory": max(readings.get("memory", 0), kv_memory_use())}

    return read
