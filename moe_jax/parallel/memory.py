"""Whether arrays will fit, judged before any is made."""

import math
from collections.abc import Sequence

import jax

from moe_jax.errors import InputError
from moe_jax.limits import GPU_SHARE, has_gpu_share, memory_available, memory_limit
from moe_jax.trees import PyTree

NOTICEABLE_BYTES = 10**9  # Reading or writing more takes long enough to say so.


def bytes_per_device(shapes: PyTree) -> int:
    """The size of each device's part of shapes that have shardings."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(shapes)
    )


def _larger_share(device: jax.Device) -> str:
    is_limited = device.platform == "gpu" and not has_gpu_share()
    return f". JAX takes 75% of a GPU unless {GPU_SHARE} is set" if is_limited else ""


def check_fits(shapes: PyTree, purpose: str, advice: str = "", more_bytes: int = 0) -> None:
    """Refuses arrays that cannot fit, with `more_bytes` beside them on each device."""
    devices = list(jax.tree.leaves(shapes)[0].sharding.addressable_devices)
    available = (devices[0].memory_stats() or {}).get("bytes_limit", memory_limit() / len(devices))
    needed = bytes_per_device(shapes) + more_bytes
    if needed > available:
        raise InputError(
            f"the model needs {needed / 1e9:,.1f} GB {purpose} on each device, "
            f"and a device has {available / 1e9:,.1f} GB{advice}{_larger_share(devices[0])}"
        )


def free_bytes(devices: Sequence[jax.Device]) -> float:
    """On each of those devices. Those of a CPU share the machine's memory."""
    statistics = devices[0].memory_stats() or {}
    if "bytes_limit" not in statistics:
        return memory_available() / len(devices)
    return statistics["bytes_limit"] - statistics.get("bytes_in_use", 0)


def check_room(device: jax.Device, needed: int, name: str, advice: str) -> None:
    """Refuses more bytes than an accelerator has left."""
    statistics = device.memory_stats() or {}
    left = statistics.get("bytes_limit", math.inf) - statistics.get("bytes_in_use", 0)
    if needed > left:
        raise InputError(
            f"{name} needs {needed / 1e9:,.1f} GB on each device, "
            f"and the weights leave {left / 1e9:,.1f} GB{advice}{_larger_share(device)}"
        )
