"""The one place that decides which backend runs a computation."""

import functools
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.config import BACKENDS
from moe_jax.errors import InputError, first_line, require
from moe_jax.quantization import Weight, is_quantized

log = logging.getLogger(__name__)

_HOPPER = 9.0  # Its compute capability.


def _mesh_device() -> jax.sharding.AbstractDevice | None:
    return jax.sharding.get_abstract_mesh().abstract_device


def target_platform() -> str:
    """What is being traced for: the mesh's devices, or else the default one. Such as "gpu"."""
    device = _mesh_device()
    return device.platform if device else jax.default_backend()


def _is_elsewhere() -> bool:
    """Whether a program is being compiled for an accelerator that this machine lacks."""
    return target_platform() not in ("cpu", jax.default_backend())


def compute_capability() -> float:
    """That of the target if it is an NVIDIA GPU, such as 9.0 for Hopper. Otherwise 0."""
    if (elsewhere := _mesh_device()) and _is_elsewhere():
        return _HOPPER if re.search(r"H[12]00", elsewhere.device_kind) else 0.0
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
    if target_platform() == jax.default_backend() == "cpu" and dtype != "float64":
        return "xla" if kernels_failure("cpu") else "cpu"
    if target_platform() == "gpu" and compute_capability() == _HOPPER and dtype == "bfloat16":
        return "mosaic" if _is_elsewhere() or not kernels_failure("mosaic") else "xla"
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
    # Without a GPU here, `mosaic` may be being compiled for one.
    if backend == "cpu" or (compute_capability() and not _is_elsewhere()):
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


def uses_hopper_quantized(backend: str, dtype: DTypeLike, weight: Weight) -> bool:
    """Whether our kernel can multiply inputs of `dtype` by a weight, which it dequantises."""
    fits = is_quantized(weight) and weight.shape[-1] % 64 == 0
    may_be = fits and backend in ("auto", "mosaic") and _is_one_device()
    return may_be and choose_backend(backend, dtype) == "mosaic"


def uses_hopper_attention(backend: str, dtype: DTypeLike, head_size: int, group: int) -> bool:
    """Whether our kernel serves a KV cache, of which `group` query heads share each head."""
    fits = head_size in (64, 128, 256) and group <= 64
    return fits and choose_backend(backend, dtype) == "mosaic"


def needs_static_attention(backend: str, dtype: DTypeLike, head_size: int, group: int) -> bool:
    """Whether attention over the KV cache runs in XLA on a GPU, where a loop of unknown length
    would wait for the host. Its work then follows the width of the page table."""
    is_gpu = target_platform() == "gpu"
    return is_gpu and not uses_hopper_attention(backend, dtype, head_size, group)


def uses_cudnn_attention(backend: str, dtype: DTypeLike, head_size: int) -> bool:
    """cuDNN's fused attention takes 16-bit floats, from Ampere on, in heads of certain sizes."""
    capability = compute_capability()
    largest = 256 if capability >= 9 else 128
    fits = jnp.dtype(dtype).itemsize == 2 and head_size % 8 == 0 and head_size <= largest
    # cuDNN compiles only beside a device.
    return backend != "xla" and capability >= 8 and fits and not _is_elsewhere()
