"""The weights of a layer's experts. E experts, model width D, hidden width F."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class ExpertParams(NamedTuple):
    """A pytree of SwiGLU experts. Expert e computes (silu(x·gate[e]) ⊙ x·up[e])·down[e]."""

    gate: jax.Array  # [E, D, F]
    up: jax.Array  # [E, D, F]
    down: jax.Array  # [E, F, D]

    @classmethod
    def from_weights(cls, w_gate: ArrayLike, w_up: ArrayLike, w_down: ArrayLike) -> "ExpertParams":
        """Takes weights of shapes [E, D, F], [E, D, F] and [E, F, D]. Copies nothing under jit."""
        params = cls(jnp.asarray(w_gate), jnp.asarray(w_up), jnp.asarray(w_down))
        params.check()
        return params

    def check(self) -> None:
        """Raises ValueError unless the three arrays are floats of matching shapes."""
        gate, up, down = (w.shape for w in self)
        if len(gate) != 3 or 0 in gate or up != gate or down != (gate[0], gate[2], gate[1]):
            raise ValueError(
                "expert weights must be [E, D, F], [E, D, F] and [E, F, D], "
                f"got {gate}, {up} and {down}"
            )
        for w in self:
            if not jnp.issubdtype(w.dtype, jnp.floating):
                raise ValueError(f"expert weights must be floats, got {w.dtype}")

    def astype(self, dtype: jax.typing.DTypeLike) -> "ExpertParams":
        return ExpertParams(*(w.astype(dtype) for w in self))


class Inputs(NamedTuple):
    """What the expert layer is differentiated by. Its gradients have the same form."""

    params: ExpertParams
    x: jax.Array  # [T, D], in the weights' dtype
    gates: jax.Array  # [T, K], at least float32
