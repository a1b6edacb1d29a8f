"""The weights of a layer's experts. E experts, model width D, hidden width F."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def _check(weights: Sequence[jax.Array], layout: str) -> None:
    gate, up, down = (w.shape for w in weights)
    if len(gate) != 3 or 0 in gate or up != gate or down != (gate[0], gate[2], gate[1]):
        raise ValueError(f"expert weights must be {layout}, got {gate}, {up} and {down}")
    for w in weights:
        if not jnp.issubdtype(w.dtype, jnp.floating):
            raise ValueError(f"expert weights must be floats, got {w.dtype}")


class ExpertParams(NamedTuple):
    """A pytree of SwiGLU experts. Expert e computes down[e]·(silu(gate[e]·x) ⊙ up[e]·x).

    Each matrix is [out, in], as in published checkpoints, so that it can be used as it lies there.
    """

    gate: jax.Array  # [E, F, D]
    up: jax.Array  # [E, F, D]
    down: jax.Array  # [E, D, F]

    @classmethod
    def from_weights(cls, w_gate: ArrayLike, w_up: ArrayLike, w_down: ArrayLike) -> "ExpertParams":
        """From weights of shapes [E, D, F], [E, D, F] and [E, F, D], which it transposes."""
        weights = [jnp.asarray(w) for w in (w_gate, w_up, w_down)]
        _check(weights, "[E, D, F], [E, D, F] and [E, F, D]")
        return cls(*(w.mT for w in weights))

    def to_weights(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The arguments of `from_weights`."""
        self.check()
        return self.gate.mT, self.up.mT, self.down.mT

    def check(self) -> None:
        """Raises ValueError unless the three arrays are floats of matching shapes."""
        _check(self, "[E, F, D], [E, F, D] and [E, D, F]")

    def astype(self, dtype: jax.typing.DTypeLike) -> "ExpertParams":
        return ExpertParams(*(w.astype(dtype) for w in self))


class Inputs(NamedTuple):
    """What the expert layer is differentiated by. Its gradients have the same form."""

    params: ExpertParams
    x: jax.Array  # [T, D], in the weights' dtype, or in float32 beside 16-bit weights
    gates: jax.Array  # [T, K], at least float32
