"""Calls a NumPy kernel from a JAX program, on XLA's own buffers."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from moe_jax.kernels.target import only_on
from moe_jax.kernels.varying import vary_like

_ELSEWHERE = (
    "the cpu backend runs only on this process's CPU; "
    "use backend='xla' on other devices and to export a program"
)
_HUGE_PAGE = 2 << 20
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def _as_input(buffer: Any) -> np.ndarray:
    array = np.asarray(buffer)
    return array.view(np.uint16) if array.itemsize == 2 else array


def _as_output(buffer: Any) -> np.ndarray:
    array = _as_input(buffer)
    if _LIBC and array.nbytes >= 2 * _HUGE_PAGE:
        # XLA's large buffers are fresh memory, and faulting it in 4 KiB at a time is slow.
        skip = -array.ctypes.data % mmap.PAGESIZE
        start, size = (
            ctypes.c_void_p(array.ctypes.data + skip),
            ctypes.c_size_t(array.nbytes - skip),
        )
        _LIBC.madvise(start, size, mmap.MADV_HUGEPAGE)
    return array


def host_call(kernel: Callable[..., None], results: tuple, *args: Any) -> Any:
    """Runs kernel(*outputs, *args), where `results` gives the outputs' shapes and dtypes."""

    def on_host(_context: Any, outputs: tuple, *inputs: Any) -> None:
        kernel(*jax.tree.map(_as_output, outputs), *jax.tree.map(_as_input, inputs))

    args = (*args[:-1], only_on("cpu", args[-1], _ELSEWHERE, exports=False))
    return vary_like(buffer_callback(on_host, results, vmap_method="sequential")(*args), args)
