"""The one place that decides which backend runs a computation."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.config import BACKENDS
from moe_jax.errors import InputError, first_line, require

log = logging.getLogger(__name__)


def compute_capability() -> float:
    """That of the default device if it is an NVIDIA GPU, such as 9.0 for Hopper. Otherwise 0."""
    device = jax.local_devices()[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return float(device.compute_capability) if is_cuda else 0.0


def _check_cpu_kernels() -> None:
    """One product, which takes the compiler, the vector code, the threads and XLA's interface."""
    from moe_jax.kernels.cpu.linear import products  # Numba is slow to import.

    rng = np.random.default_rng(0)
    x = rng.standard_normal((9, 256), np.float32)
    weight = rng.standard_normal((700, 256), np.float32)
    (y,) = jax.jit(products)(x, (weight,))
    if not np.allclose(y, np.einsum("td,nd->tn", x, weight), atol=1e-3):
        raise ArithmeticError("a test product came out wrong")


@functools.cache
def cpu_kernels_failure() -> str | None:
    """Why the CPU kernels cannot be used in this process, or None if they work."""
    try:
        # A thread of its own is outside of the caller's trace and mesh.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_check_cpu_kernels).result()
    except Exception as error:  # Numba, LLVM and XLA each raise their own kinds.
        log.warning(
            "The CPU kernels do not work here, so `auto` means `xla`: %s", first_line(error)
        )
        return first_line(error)
    return None


def choose_backend(backend: str, dtype: DTypeLike) -> str:
    """The backend that `backend` stands for here. Refuses one that cannot compute in `dtype`."""
    require(backend in BACKENDS, f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    name = jnp.dtype(dtype).name
    if backend == "auto":  # Never `mosaic`, until that has passed on real hardware.
        suits_cpu = jax.default_backend() == "cpu" and name != "float64"
        return "cpu" if suits_cpu and not cpu_kernels_failure() else "xla"
    if backend == "cpu" and name == "float64":
        raise InputError("the cpu backend cannot compute in float64; use backend='xla'")
    if backend == "mosaic" and name != "bfloat16":
        raise InputError(f"the mosaic backend needs dtype bfloat16; for {name}, use backend='xla'")
    if backend == "cpu" or compute_capability():  # Otherwise it may be being lowered for a GPU.
        check_device(backend)
    return backend


def check_device(backend: str) -> None:
    """Refuses a backend that the default device cannot run, before anything is traced."""
    device = jax.default_backend()
    if backend == "cpu" and device != "cpu":
        raise InputError(f"the cpu backend cannot run on {device}; use backend='xla'")
    if backend == "cpu" and (failure := cpu_kernels_failure()):
        raise InputError(f"the cpu backend does not work here ({failure}); use backend='xla'")
    if backend == "mosaic" and compute_capability() != 9.0:
        raise InputError("the mosaic backend needs an NVIDIA Hopper GPU; use backend='xla'")


def uses_cpu_inference_kernels(backend: str, dtype: DTypeLike) -> bool:
    """Whether the kernels that read weights and the KV cache in place serve inputs of `dtype`."""
    mesh = jax.sharding.get_abstract_mesh()
    is_one_device = mesh.size <= 1 or bool(mesh.manual_axes)
    is_float32 = jnp.dtype(dtype) == jnp.float32
    return is_one_device and is_float32 and choose_backend(backend, dtype) == "cpu"


def uses_cudnn_attention(backend: str, dtype: DTypeLike, head_size: int) -> bool:
    """cuDNN's fused attention takes 16-bit floats, from Ampere on, in heads of certain sizes."""
    capability = compute_capability()
    largest = 256 if capability >= 9 else 128
    fits = jnp.dtype(dtype).itemsize == 2 and head_size % 8 == 0 and head_size <= largest
    return backend != "xla" and capability >= 8 and fits
