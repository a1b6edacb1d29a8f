"""What our Mosaic GPU kernels know of the device."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.kernels.target import only_on

Ref = Any  # Pallas has no one public type for references and their views.

_H100_PROCESSORS = 132
_ELSEWHERE = "the mosaic backend needs an NVIDIA Hopper GPU; use backend='xla' on other devices"


def processor_count() -> int:
    """Of the default device, or of an H100 when a program is compiled on another machine."""
    return getattr(jax.local_devices()[0], "core_count", _H100_PROCESSORS)


def only_on_cuda(operand: jax.Array) -> jax.Array:
    return only_on("cuda", operand, _ELSEWHERE, exports=True)


def shared_matrices(*shape: int) -> Ref:
    """Shared memory for bfloat16 matrices, in the arrangement that the tensor cores read."""
    # Pallas's annotations make these two classes seem abstract.
    tiling = plgpu.TilingTransform((8, 64))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=(tiling, swizzle))
