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

_HOPPER = 9.0  # Its compute capability.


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


def _check_mosaic_kernels() -> None:
    from moe_jax.kernels.gpu.check import check_kernels  # Pallas is slow to import.

    check_kernels()


@functools.cache
def kernels_failure(backend: str) -> str | None:
    """Why the kernels of `cpu` or `mosaic` cannot be used in this process, or None if they work."""
    check = _check_cpu_kernels if backend == "cpu" else _check_mosaic_kernels
    try:
        # A thread of its own is outside of the caller's trace and mesh.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check).result()
    except Exception as error:  # Numba, LLVM, Mosaic and XLA each raise their own kinds.
        cause = first_line(error)
        log.warning("The %s kernels do not work here, so `auto` means `xla`: %s", backend, cause)
        return cause
    return None


def _fastest_backend(dtype: str) -> str:
    if jax.default_backend() == "cpu" and dtype != "float64":
        return "xla" if kernels_failure("cpu") else "cpu"
    if compute_capability() == _HOPPER and dtype == "bfloat16":
        return "xla" if kernels_failure("mosaic") else "mosaic"
    return "xla"


def choose_backend(backend: str, dtype: DTypeLike) -> str:
    """The backend that `backend` stands for here. Refuses one that cannot compute in `dtype`."""
    require(backend in BACKENDS, f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    name = jnp.dtype(dtype).name
    if backend == "auto":
        return _fastest_backend(name)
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
    if backend == "mosaic" and compute_capability() != _HOPPER:
        raise InputError("the mosaic backend needs an NVIDIA Hopper GPU; use backend='xla'")
    if backend in ("cpu", "mosaic") and (cause := kernels_failure(backend)):
        raise InputError(f"the {backend} backend does not work here ({cause}); use backend='xla'")


def _is_one_device() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size <= 1 or bool(mesh.manual_axes)


def uses_cpu_inference_kernels(backend: str, dtype: DTypeLike) -> bool:
    """Whether the kernels that read weights and the KV cache in place serve inputs of `dtype`."""
    is_float32 = jnp.dtype(dtype) == jnp.float32
    may_be_cpu = is_float32 and backend in ("auto", "cpu")
    return may_be_cpu and _is_one_device() and choose_backend(backend, dtype) == "cpu"


def uses_hopper_attention(backend: str, dtype: DTypeLike, head_size: int, group: int) -> bool:
    """Whether our kernel serves a KV cache, of which `group` query heads share each head."""
    fits = head_size in (64, 128, 256) and group <= 64
    return _is_one_device() and fits and choose_backend(backend, dtype) == "mosaic"


def uses_cudnn_attention(backend: str, dtype: DTypeLike, head_size: int) -> bool:
    """cuDNN's fused attention takes 16-bit floats, from Ampere on, in heads of certain sizes."""
    capability = compute_capability()
    largest = 256 if capability >= 9 else 128
    fits = jnp.dtype(dtype).itemsize == 2 and head_size % 8 == 0 and head_size <= largest
    return backend != "xla" and capability >= 8 and fits
