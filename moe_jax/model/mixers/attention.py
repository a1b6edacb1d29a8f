"""Causal grouped-query attention with RoPE."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from moe_jax.kernels.backends import choose_backend, needs_static_attention, uses_cudnn_attention
from moe_jax.kernels.derivative import Passes, run_passes
from moe_jax.kernels.products import precision_for
from moe_jax.model.layers import RMSNorm, add_bias, linear, random_param, zero_param
from moe_jax.model.mixers.mixer import Mixer, Places, State, StateSpec
from moe_jax.model.mixers.paged import paged_attention
from moe_jax.model.mixers.rope import Rope
from moe_jax.parallel.sharding import TOKEN_AXES, current_mesh, fitting_spec

_NO_WINDOW = 1 << 30

_Heads = tuple[jax.Array, jax.Array, jax.Array]  # q, k and v


def _in_xla(*heads: jax.Array, scale: float, window: int, cudnn: bool = False) -> jax.Array:
    with jax.default_matmul_precision(precision_for(heads[0].dtype)):
        return jax.nn.dot_product_attention(
            *heads,
            scale=scale,
            is_causal=True,
            local_window_size=(window - 1, 0) if window < heads[0].shape[1] else None,
            implementation="cudnn" if cudnn else "xla",
        )


def _in_cpu_kernel(
    q: jax.Array, k: jax.Array, v: jax.Array, scale: float, window: int
) -> jax.Array:
    from moe_jax.kernels.cpu import attention  # Numba is slow to import.

    def forward(heads: _Heads, _indices: None, _save: bool) -> tuple[jax.Array, None]:
        return attention.forward(*heads, window), None

    def backward(heads: _Heads, _indices: None, _saved: None, dy: jax.Array) -> _Heads:
        return attention.backward(*heads, window, dy)

    def plain(heads: _Heads, _indices: None) -> jax.Array:
        return _in_xla(*(a.swapaxes(1, 2) for a in heads), scale=1, window=window).swapaxes(1, 2)

    wide_q, wide_k, wide_v = (array.astype(jnp.float32).swapaxes(1, 2) for array in (q, k, v))
    y = run_passes(Passes(forward, backward, plain), (wide_q * scale, wide_k, wide_v), None)
    return y.swapaxes(1, 2).astype(q.dtype)


def causal_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    backend: str,
    scale: float | None = None,
    window: int = _NO_WINDOW,
) -> jax.Array:
    """softmax(scale · q·kᵀ)·v over the last `window` positions, for [B, S, H, head].

    k and v may have fewer heads. The default scale is 1 / √head.
    """
    cudnn = uses_cudnn_attention(backend, q.dtype, q.shape[-1])
    attend: Callable[..., jax.Array] = functools.partial(_in_xla, cudnn=cudnn)
    if choose_backend(backend, q.dtype) == "cpu":
        attend = _in_cpu_kernel
    attend = functools.partial(attend, scale=scale or q.shape[-1] ** -0.5, window=window)
    mesh = current_mesh()
    if mesh is not None:  # The compiler cannot split a kernel, so give each device its own heads.
        spec = fitting_spec(mesh, k.shape, TOKEN_AXES, (), ("model",))
        # cuDNN's primitives do not say over which axes their results vary.
        attend = jax.shard_map(attend, in_specs=spec, out_specs=spec, check_vma=not cudnn)
    return attend(q, k, v)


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
    norm_eps: float = 1e-6
    clip_qkv: float | None = None

    def build(self, backend: str, rngs: nnx.Rngs) -> Attention:
        return Attention(self, backend, rngs=rngs)


class Attention(Mixer):
    """The mixer that an `AttentionSpec` describes. It keeps keys and values in pages."""

    def __init__(self, spec: AttentionSpec, backend: str, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.backend = backend
        query_width = spec.num_heads * spec.head_size
        key_width = spec.num_kv_heads * spec.head_size

        def projection(width: int) -> nnx.Param:
            return random_param(rngs, (width, spec.d_model), "mixer", ("heads", "embed"))

        def bias(width: int) -> nnx.Param | None:
            return zero_param((width,), "mixer", ("heads",)) if spec.qkv_bias else None

        def norm(width: int) -> RMSNorm | None:
            if spec.qk_norm == "none":
                return None
            return RMSNorm(spec.head_size if spec.qk_norm == "head" else width, spec.norm_eps)

        self.queries = projection(query_width)
        self.keys = projection(key_width)
        self.values = projection(key_width)
        self.out = random_param(rngs, (spec.d_model, query_width), "mixer", ("embed", "heads"))
        self.query_bias = bias(query_width)
        self.key_bias = bias(key_width)
        self.value_bias = bias(key_width)
        self.out_bias = zero_param((spec.d_model,), "mixer", ("embed",)) if spec.out_bias else None
        self.query_norm = norm(query_width)
        self.key_norm = norm(key_width)

    @property
    def state_spec(self) -> StateSpec:
        keys = values = (self.spec.num_kv_heads, self.spec.head_size)
        return StateSpec(per_token=(keys, values))

    def reads_whole_table(self, dtype: DTypeLike) -> bool:
        group = self.spec.num_heads // self.spec.num_kv_heads
        return needs_static_attention(self.backend, dtype, self.spec.head_size, group)

    def mixing_flops(self, seq_len: int) -> float:
        window = min(self.spec.window or seq_len, seq_len)
        keys_seen = window - window * (window - 1) / (2 * seq_len)
        return 4 * keys_seen * self.spec.num_heads * self.spec.head_size

    def _into_heads(self, x: jax.Array, bias: nnx.Param | None, norm: RMSNorm | None) -> jax.Array:
        rows = x.shape[:2]
        x = add_bias(x, bias)
        if norm is not None:
            x = norm(x.reshape(*rows, -1, norm.scale.shape[0]))
        if self.spec.clip_qkv:
            x = jnp.clip(x, -self.spec.clip_qkv, self.spec.clip_qkv)
        return x.reshape(*rows, -1, self.spec.head_size)

    def _heads(self, x: jax.Array, positions: jax.Array, length: int = 0) -> _Heads:
        """[B, S, D] -> queries, keys and values [B, S, heads, head]."""
        q, k, v = linear(x, self.queries, self.keys, self.values, backend=self.backend)
        q = self._into_heads(q, self.query_bias, self.query_norm)
        k = self._into_heads(k, self.key_bias, self.key_norm)
        q, k = self.spec.rope(q, k, positions, length)
        return q, k, self._into_heads(v, self.value_bias, None)

    def _output(self, heads: jax.Array) -> jax.Array:
        (y,) = linear(heads.reshape(*heads.shape[:2], -1), self.out, backend=self.backend)
        return add_bias(y, self.out_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        length = x.shape[1]
        q, k, v = self._heads(x, jnp.arange(length), length)
        window = self.spec.window or _NO_WINDOW
        return self._output(causal_attention(q, k, v, self.backend, self.spec.scale, window))

    def extend(self, x: jax.Array, state: State, places: Places) -> tuple[jax.Array, State]:
        q, k, v = self._heads(x, jnp.asarray(places.positions))
        state = state.write_pages(places, k[0], v[0])
        window = self.spec.window or _NO_WINDOW
        y = paged_attention(q[0] * self.spec.scale, state, places, window, self.backend)
        return self._output(y[None]), state
