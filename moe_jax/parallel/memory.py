"""Whether arrays will fit, judged before any is made."""

import math

import jax

from moe_jax.errors import InputError
from moe_jax.limits import memory_limit
from moe_jax.trees import PyTree

NOTICEABLE_BYTES = 10**9  # Reading or writing more takes long enough to say so.


def bytes_per_device(shapes: PyTree) -> int:
    """The size of each device's part of shapes that have shardings."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(shapes)
    )


def check_fits(shapes: PyTree, purpose: str, advice: str = "") -> None:
    """Refuses arrays that cannot fit even before activations are counted."""
    devices = list(jax.tree.leaves(shapes)[0].sharding.addressable_devices)
    available = (devices[0].memory_stats() or {}).get("bytes_limit", memory_limit() / len(devices))
    needed = bytes_per_device(shapes)
    if needed > available:
        raise InputError(
            f"the model needs {needed / 1e9:,.1f} GB {purpose} on each device, "
            f"and a device has {available / 1e9:,.1f} GB{advice}"
        )
