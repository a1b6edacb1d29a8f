"""Keeps the C allocator from giving a step's memory back to the system after every step."""

import ctypes
import platform

import jax

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """Makes glibc reuse freed memory. This holds for the whole process, so only programs call it.

    On CPU, XLA allocates a program's temporaries anew for each call. By default glibc maps and
    unmaps such large blocks, and every step then pays a fault for each page that it touches.
    Call it before other threads start, as they do at JAX's first array and PyArrow's import.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 1)  # A thread's own arena would still map blocks of over 64 MB.
    if jax.default_backend() == "cpu":
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
