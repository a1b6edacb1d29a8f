"""Rotary positions, RoPE (Su et al., arXiv:2104.09864), and the ways of stretching them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.config import RopeScaling


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates pairs among the first `size` values of a head.

    Attributes:
        interleaved: whether a pair are neighbours. Otherwise they are `size` / 2 apart.
        share: of the pairs that turn at all, the fastest first.
    """

    size: int
    theta: float
    scaling: RopeScaling = dataclasses.field(default_factory=RopeScaling)
    interleaved: bool = False
    share: float = 1.0

    def _stretched_share(self, plain: np.ndarray) -> np.ndarray | float:
        """How far each frequency moves from its plain value to 1 / factor of it."""
        scaling = self.scaling
        if scaling.kind == "linear":
            return 1.0
        assert scaling.original_positions
        original_turns = scaling.original_positions / (2 * math.pi)
        if scaling.kind == "llama3":  # By how often a pair turns within the original context.
            ramp = scaling.fast_turns - scaling.slow_turns
            return np.clip((scaling.fast_turns - original_turns * plain) / ramp, 0, 1)

        # YaRN (Peng et al., arXiv:2309.00071) ramps between the pairs that turn that often.
        low = self.size / 2 * math.log(original_turns / scaling.fast_turns, self.theta)
        high = self.size / 2 * math.log(original_turns / scaling.slow_turns, self.theta)
        if scaling.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, self.size - 1)
        return np.clip((np.arange(self.size // 2) - low) / (high - low or 1e-3), 0, 1)

    def frequencies(self, length: int = 0) -> np.ndarray:
        """[size / 2] radians per position. Only dynamic scaling depends on a sequence's length."""
        scaling = self.scaling
        theta = self.theta
        if scaling.kind == "dynamic":
            assert scaling.original_positions
            excess = max(0, length / scaling.original_positions - 1)
            theta *= (1 + scaling.factor * excess) ** (self.size / (self.size - 2))
        frequencies = theta ** -(np.arange(0, self.size, 2) / self.size)
        if scaling.kind not in ("none", "dynamic"):
            frequencies *= 1 - self._stretched_share(frequencies) * (1 - 1 / scaling.factor)
        frequencies[int(self.share * self.size // 2) :] = 0
        return frequencies.astype(np.float32)

    def slowdowns(self) -> np.ndarray:
        """By what factor each frequency is below its plain value. It is infinite if that is 0."""
        with np.errstate(divide="ignore"):
            return Rope(self.size, self.theta).frequencies() / self.frequencies()

    def __call__(
        self, q: jax.Array, k: jax.Array, positions: jax.Array, length: int = 0
    ) -> tuple[jax.Array, jax.Array]:
        """Rotates queries and keys [B, S, H, head] that stand at `positions` [S] or [B, S]."""
        by_row = jnp.atleast_2d(positions).astype(jnp.float32)
        angles = by_row[..., None] * self.frequencies(length)[None, None]
        both = jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * self.scaling.amplitude
        both = jax.lax.optimization_barrier(both)  # Or each head would compute them again.
        cos, sin = both[..., None, :]

        def rotate(x: jax.Array) -> jax.Array:
            """It leaves each pair apart, which changes no product of a query and a key."""
            own, rest = jnp.split(x, [self.size], axis=-1)
            a, b = (own[..., ::2], own[..., 1::2]) if self.interleaved else jnp.split(own, 2, -1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1).astype(x.dtype)

        return rotate(q), rotate(k)
