"""Causal grouped-query attention with RoPE."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from moe_jax.kernels.backends import needs_static_attention
from moe_jax.model.layers import RMSNorm, add_bias, linear, random_param, zero_param
from moe_jax.model.mixers.causal import NO_WINDOW, causal_attention
from moe_jax.model.mixers.mixer import Mixer, or_counted
from moe_jax.model.mixers.paged import paged_attention
from moe_jax.model.mixers.rope import Rope
from moe_jax.model.mixers.state import Places, State, StateSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One layer's attention. `docs/configuration.md` explains the fields of the same names."""

    d_model: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    scale: float
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["none", "head", "all_heads"] = "none"
    value_norm: bool = False
    norm_eps: float = 1e-6
    clip_qkv: float | None = None
    has_gate: bool = False
    has_sinks: bool = False
    keys_as_values: bool = False

    def build(self, backend: str, rngs: nnx.Rngs) -> Attention:
        return Attention(self, backend, rngs=rngs)


class _Heads(NamedTuple):
    """Each [B, S, heads, head]."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    gates: jax.Array | None


class Attention(Mixer):
    """The mixer that an `AttentionSpec` describes. It keeps keys and values in pages.

    With a gate (Qiu et al., arXiv:2505.06708), each head's rows of `queries` are followed by as
    many for its gate, as in published checkpoints.
    """

    def __init__(self, spec: AttentionSpec, backend: str, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.backend = backend
        query_width = spec.num_heads * spec.head_size
        key_width = spec.num_kv_heads * spec.head_size
        query_rows = 2 * query_width if spec.has_gate else query_width

        def projection(width: int) -> nnx.Param:
            return random_param(rngs, (width, spec.d_model), "mixer", ("heads", "embed"))

        def bias(width: int) -> nnx.Param | None:
            return zero_param((width,), "mixer", ("heads",)) if spec.qkv_bias else None

        def norm(width: int) -> RMSNorm | None:
            if spec.qk_norm == "none":
                return None
            return RMSNorm(spec.head_size if spec.qk_norm == "head" else width, spec.norm_eps)

        self.queries = projection(query_rows)
        self.keys = projection(key_width)
        self.values = None if spec.keys_as_values else projection(key_width)
        self.out = random_param(rngs, (spec.d_model, query_width), "mixer", ("embed", "heads"))
        self.query_bias = bias(query_rows)
        self.key_bias = bias(key_width)
        self.value_bias = None if spec.keys_as_values else bias(key_width)
        self.out_bias = zero_param((spec.d_model,), "mixer", ("embed",)) if spec.out_bias else None
        self.query_norm = norm(query_width)
        self.key_norm = norm(key_width)
        self.value_norm = RMSNorm(None, spec.norm_eps) if spec.value_norm else None
        self.sinks = zero_param((spec.num_heads,), "mixer", ("heads",)) if spec.has_sinks else None

    @property
    def state_spec(self) -> StateSpec:
        keys = values = (self.spec.num_kv_heads, self.spec.head_size)
        return StateSpec(per_token=(keys, values), window=self.spec.window)

    def reads_whole_table(self, dtype: DTypeLike) -> bool:
        group = self.spec.num_heads // self.spec.num_kv_heads
        return needs_static_attention(self.backend, dtype, self.spec.head_size, group)

    def mixing_flops(self, seq_len: int) -> float:
        window = min(self.spec.window or seq_len, seq_len)
        keys_seen = window - window * (window - 1) / (2 * seq_len)
        return 4 * keys_seen * self.spec.num_heads * self.spec.head_size

    def _into_heads(self, x: jax.Array, norm: RMSNorm | None) -> jax.Array:
        rows = x.shape[:2]
        if norm is not None:
            width = self.spec.head_size if norm.scale is None else norm.scale.shape[0]
            x = norm(x.reshape(*rows, -1, width))
        if self.spec.clip_qkv:
            x = jnp.clip(x, -self.spec.clip_qkv, self.spec.clip_qkv)
        return x.reshape(*rows, -1, self.spec.head_size)

    def _heads(self, x: jax.Array, positions: jax.Array, length: int = 0) -> _Heads:
        """Of x [B, S, D]."""
        spec = self.spec
        weights = (own for own in (self.queries, self.keys, self.values) if own is not None)
        q, k, *others = linear(x, *weights, backend=self.backend)
        q = add_bias(q, self.query_bias)
        k = add_bias(k, self.key_bias)
        v = add_bias(others[0], self.value_bias) if others else k
        gates = None
        if spec.has_gate:
            q, gates = jnp.split(q.reshape(*x.shape[:2], spec.num_heads, -1), 2, axis=-1)
        q = self._into_heads(q, self.query_norm)
        k = self._into_heads(k, self.key_norm)
        q, k = spec.rope(q, k, positions, length)
        return _Heads(q, k, self._into_heads(v, self.value_norm), gates)

    def _output(self, heads: jax.Array, gates: jax.Array | None) -> jax.Array:
        if gates is not None:
            heads *= jax.nn.sigmoid(gates)
        (y,) = linear(heads.reshape(*heads.shape[:2], -1), self.out, backend=self.backend)
        return add_bias(y, self.out_bias)

    def _sink_logits(self) -> jax.Array | None:
        return None if self.sinks is None else self.sinks[...]

    def __call__(self, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        length = x.shape[1]
        q, k, v, gates = self._heads(x, or_counted(positions, length), length)
        window = self.spec.window or NO_WINDOW
        sinks = self._sink_logits()
        y = causal_attention(q, k, v, self.backend, self.spec.scale, window, sinks, positions)
        return self._output(y, gates)

    def extend(self, x: jax.Array, state: State, places: Places) -> tuple[jax.Array, State]:
        q, k, v, gates = self._heads(x, jnp.asarray(places.positions))
        state = state.write_pages(places, k[0], v[0])
        window = self.spec.window or NO_WINDOW
        sinks = self._sink_logits()
        y = paged_attention(q[0] * self.spec.scale, state, places, window, self.backend, sinks)
        y = self._output(y[None], gates)
        if self.out_bias is not None:  # The CPU kernels skip padding only while it is zero.
            y = jnp.where(places.sequences[None, :, None] >= 0, y, 0)
        return y, state
