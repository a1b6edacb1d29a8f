"""Where a layer's experts come from: arrays, or memory that something else is filling."""

from typing import Any, NamedTuple

import jax

from moe_jax.experts.params import ExpertParams

LOADING, READY, FAILED = 0, 1, 2


class InPlace(NamedTuple):
    """E experts anywhere in this process's memory, for float32 tokens and the `cpu` kernel only.

    The kernel waits while an expert's state is LOADING. If it is FAILED, its tokens get NaN.
    """

    like: jax.Array  # [0, F, D], of the weights' dtype
    addresses: Any  # [E, 8] uint32: the 64-bit addresses of gate, up, down and an int64 state

    def apply(self, x: jax.Array, experts: jax.Array, gates: jax.Array) -> jax.Array:
        from moe_jax.kernels import swiglu  # Numba is slow to import.

        return swiglu.forward(experts.size, tuple(self), x, experts, gates, save=False)[0]


Provider = ExpertParams | InPlace
