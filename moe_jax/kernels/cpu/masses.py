"""The sampler's one pass over a vocabulary. NumPy's exponential would take five times as long."""

import ctypes
import functools
from collections.abc import Callable

import numba
import numpy as np

from moe_jax.kernels.cpu.runtime import compile_to_c
from moe_jax.kernels.cpu.scalar import add_in_any_order, exp

_FLOATS = numba.types.CPointer(numba.float32)
_SIGNATURE = numba.void(_FLOATS, _FLOATS, *[numba.int64] * 2, *[numba.float32] * 3)
_PROTOTYPE = ctypes.CFUNCTYPE(
    None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2, *[ctypes.c_float] * 3
)


def _masses(
    logits: np.ndarray,
    masses: np.ndarray,
    count: int,
    block: int,
    least: np.float32,
    largest: np.float32,
    scale: np.float32,
) -> None:
    for start in range(0, count, block):
        total = np.float32(0)
        for index in range(start, min(count, start + block)):
            weight = exp((logits[index] - largest) * scale)
            total = add_in_any_order(total, weight if logits[index] >= least else np.float32(0))
        masses[start // block] = total


@functools.cache
def _compiled() -> Callable[..., None]:
    address = compile_to_c(_masses, _SIGNATURE).address
    assert address is not None
    return _PROTOTYPE(address)


def block_masses(
    logits: np.ndarray, block: int, least: float, largest: float, scale: float
) -> np.ndarray:
    """For each block, the sum of exp((logit - largest) · scale) over logits of `least` or more."""
    logits = np.ascontiguousarray(logits, np.float32)
    masses = np.empty(-(-len(logits) // block), np.float32)
    _compiled()(logits.ctypes.data, masses.ctypes.data, len(logits), block, least, largest, scale)
    return masses
