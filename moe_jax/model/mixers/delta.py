"""Gated DeltaNet (Yang et al., arXiv:2412.06464): a mixer whose state has a fixed size."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.config import DeltaConfig
from moe_jax.model.layers import RMSNorm, linear, random_param, wide_linear
from moe_jax.model.mixers import delta_rule
from moe_jax.model.mixers.convolution import convolve, convolve_step
from moe_jax.model.mixers.mixer import Mixer
from moe_jax.model.mixers.state import Places, State, StateSpec, read_slots, write_slots
from moe_jax.parameters import ParamInfo

# A new head forgets at a rate of its own, which is drawn from this range. With the steps' bias, its
# memory then lasts from about six tokens to a hundred.
_RATES = (1.0, 16.0)
_FIRST_STEP = 0.01
_FORGETS_ALL = -1e4  # Its exp is 0. -inf would become NaN where it is masked by a product with 0.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """One layer's DeltaNet."""

    d_model: int
    sizes: DeltaConfig
    norm_eps: float

    @property
    def key_width(self) -> int:
        return self.sizes.key_heads * self.sizes.key_dim

    @property
    def value_width(self) -> int:
        return self.sizes.value_heads * self.sizes.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width

    def build(self, backend: str, rngs: nnx.Rngs) -> DeltaNet:
        return DeltaNet(self, backend, rngs=rngs)


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def in_other_head_order(parameter: str, array: np.ndarray, sizes: DeltaConfig) -> np.ndarray:
    """A parameter of a DeltaNet, as one that differs only in `tiled_heads` needs it."""
    by_head = ("inputs", "convolution", "gates", "strengths", "steps", "log_rates", "step_bias")
    if parameter == "readout":
        return in_other_head_order("gates", array.T, sizes).T
    if parameter not in by_head:
        return array
    first = 2 * sizes.key_heads * sizes.key_dim if parameter in ("inputs", "convolution") else 0
    outer = sizes.value_heads // sizes.key_heads if sizes.tiled_heads else sizes.key_heads
    rows = array[first:]
    swapped = rows.reshape(outer, sizes.value_heads // outer, -1).swapaxes(0, 1)
    return np.concatenate([array[:first], swapped.reshape(rows.shape)])


class DeltaNet(Mixer):
    """The mixer that a `DeltaSpec` describes.

    Attributes:
        inputs: gives all queries, then all keys, then all values, which `convolution` smooths.
        gates: of the output.
        strengths: gives each head's β, before its sigmoid.
        steps: gives each head's step. Its α is exp(-exp(log_rates) · softplus(step + step_bias)).
    """

    def __init__(self, spec: DeltaSpec, backend: str, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.backend = backend
        heads = spec.sizes.value_heads

        def projection(width: int) -> nnx.Param:
            return random_param(rngs, (width, spec.d_model), "mixer", ("heads", "embed"))

        def by_head(values: jax.Array) -> nnx.Param:
            return nnx.Param(values, info=ParamInfo("mixer", ("heads",)))

        self.inputs = projection(spec.channels)
        self.gates = projection(spec.value_width)
        self.strengths = projection(heads)
        self.steps = projection(heads)
        taps = (spec.channels, spec.sizes.conv_width)
        self.convolution = random_param(rngs, taps, "other", (None, None))
        rates = jax.random.uniform(rngs.params(), (heads,), jnp.float32, *_RATES)
        self.log_rates = by_head(jnp.log(rates))
        self.step_bias = by_head(jnp.full(heads, math.log(math.expm1(_FIRST_STEP)), jnp.float32))
        self.norm = RMSNorm(spec.sizes.value_dim, spec.norm_eps)
        self.readout = random_param(
            rngs, (spec.d_model, spec.value_width), "mixer", ("embed", "heads")
        )

    @property
    def state_spec(self) -> StateSpec:
        sizes = self.spec.sizes
        recent = (sizes.conv_width - 1, self.spec.channels)
        return StateSpec(per_sequence=(recent, (sizes.value_heads, sizes.key_dim, sizes.value_dim)))

    def mixing_flops(self, seq_len: int) -> float:
        return 6 * self.spec.sizes.key_dim * self.spec.value_width

    def _for_value_heads(self, x: jax.Array) -> jax.Array:
        """Queries or keys [..., key_width] -> [..., value heads, key_dim], of unit length."""
        sizes = self.spec.sizes
        heads = _unit_length(x.reshape(*x.shape[:-1], sizes.key_heads, sizes.key_dim))
        copies = sizes.value_heads // sizes.key_heads
        return jnp.tile(heads, (copies, 1)) if sizes.tiled_heads else jnp.repeat(heads, copies, -2)

    def _tokens(self, x: jax.Array, convolved: jax.Array) -> delta_rule.Tokens:
        spec = self.spec
        q, k, v = jnp.split(jax.nn.silu(convolved), [spec.key_width, 2 * spec.key_width], axis=-1)
        strengths, steps = wide_linear(x, self.strengths, self.steps, backend=self.backend)
        bias, log_rates = (
            jnp.broadcast_to(own[...], steps.shape) for own in (self.step_bias, self.log_rates)
        )
        return delta_rule.Tokens(
            self._for_value_heads(q) * spec.sizes.key_dim**-0.5,
            self._for_value_heads(k),
            v.reshape(*steps.shape, -1),
            -jnp.exp(log_rates) * jax.nn.softplus(steps + bias),
            jax.nn.sigmoid(strengths),
        )

    def _output(self, y: jax.Array, gates: jax.Array, dtype: jnp.dtype) -> jax.Array:
        gated = self.norm(y).reshape(gates.shape) * jax.nn.silu(gates)
        return linear(gated.astype(dtype), self.readout, backend=self.backend)[0]

    def __call__(self, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        inputs, gates = wide_linear(x, self.inputs, self.gates, backend=self.backend)
        tokens = self._tokens(x, convolve(inputs, self.convolution[...], positions))
        if positions is not None:
            log_decays = jnp.where(positions[..., None] == 0, _FORGETS_ALL, tokens.log_decays)
            tokens = tokens._replace(log_decays=log_decays)
        return self._output(jax.vmap(delta_rule.over_sequence)(tokens), gates, x.dtype)

    def extend(self, x: jax.Array, state: State, places: Places) -> tuple[jax.Array, State]:
        runs = places.runs
        assert runs is not None
        recent, memories = state.recurrent
        inputs, gates = wide_linear(x[0], self.inputs, self.gates, backend=self.backend)
        convolved, last = convolve_step(
            inputs, self.convolution[...], read_slots(recent, runs), runs
        )
        y, memories = delta_rule.over_step(
            self._tokens(x[0], convolved), memories, runs, self.backend
        )
        state = state._replace(recurrent=(write_slots(recent, runs, last), memories))
        return self._output(y, gates, x.dtype)[None], state
