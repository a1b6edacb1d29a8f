"""How kernels are compiled, given scratch memory and spread over threads."""

import functools
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numba
import numba.extending
import numpy as np

THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
CACHE_LINE = 64
_MIN_THREAD_WORK = 1 << 22  # Multiply-adds that repay waking a thread.

_SOURCES = zlib.crc32(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py"))))

# Kernels never allocate. Without reference counts they compile faster and slicing is free.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


# Numba's own annotations count an intrinsic's typing context among its arguments.
intrinsic: Callable[..., Callable[..., Any]] = numba.extending.intrinsic


def helper(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles a function that only other kernels call."""
    options["no_cpython_wrapper"] = True
    return numba.njit(**_OPTIONS, **options)(function)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function that Python calls. It releases the GIL and is cached on disk."""
    # Numba's cache only watches a function's own file. The name makes it watch the helpers too.
    function.__qualname__ += f"_{_SOURCES:08x}"
    try:
        return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No folder to cache in, as in a read-only container.
        return numba.njit(nogil=True, **_OPTIONS)(function)


def scratch(rows: int, width: int, dtype: Any) -> np.ndarray:
    """An unfilled array with rows of at least `width`, each an odd number of cache lines long.

    Rows a power of two apart would compete for the same few cache sets.
    """
    row_bytes = (-(-width * np.dtype(dtype).itemsize // CACHE_LINE) | 1) * CACHE_LINE
    raw = np.empty(rows * row_bytes + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + rows * row_bytes].reshape(rows, row_bytes).view(dtype)


@intrinsic
def take_next(_: Any, counter: Any) -> Any:
    """Atomically adds one to counter[0] and returns its earlier value."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, context.get_constant(numba.int64, 1), "monotonic")

    return numba.int64(counter), emit


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS - 1, thread_name_prefix="moe-jax")


os.register_at_fork(after_in_child=_pool.cache_clear)


def threads_for(multiply_adds: int) -> int:
    return max(1, min(THREADS, multiply_adds // _MIN_THREAD_WORK))


def share_work(worker: Callable[[np.ndarray], None], threads: int) -> None:
    """Runs `worker(counter)` on `threads` threads, which claim tasks with `take_next`."""
    counter = np.zeros(1, np.int64)
    helpers = [_pool().submit(worker, counter) for _ in range(threads - 1)]
    try:
        worker(counter)
    finally:
        # A helper that is still queued, behind another device's call, has nothing left to do.
        started = [future for future in helpers if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
