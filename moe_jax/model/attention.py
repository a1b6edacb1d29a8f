"""Causal grouped-query attention with rotary positions."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.config import ModelConfig
from moe_jax.experts.apply import choose_backend, compute_capability
from moe_jax.kernels.derivative import Passes, run_passes
from moe_jax.model.cache import LayerCache, Places, cached_attention
from moe_jax.model.layers import RMSNorm, linear, random_param
from moe_jax.model.rotary import Rotation, rotate
from moe_jax.parallel.sharding import TOKEN_AXES, current_mesh, fitting_spec

_NO_WINDOW = 1 << 30

_Heads = tuple[jax.Array, jax.Array, jax.Array]  # q, k and v


def _in_xla(*heads: jax.Array, scale: float, window: int, cudnn: bool = False) -> jax.Array:
    return jax.nn.dot_product_attention(
        *heads,
        scale=scale,
        is_causal=True,
        local_window_size=(window - 1, 0) if window < heads[0].shape[1] else None,
        implementation="cudnn" if cudnn else "xla",
    )


def _on_host(q: jax.Array, k: jax.Array, v: jax.Array, scale: float, window: int) -> jax.Array:
    from moe_jax.kernels import attention  # Numba is slow to import.

    def forward(heads: _Heads, _indices: None, _save: bool) -> tuple[jax.Array, None]:
        return attention.forward(*heads, window), None

    def backward(heads: _Heads, _indices: None, _saved: None, dy: jax.Array) -> _Heads:
        return attention.backward(*heads, window, dy)

    def plain(heads: _Heads, _indices: None) -> jax.Array:
        return _in_xla(*(a.swapaxes(1, 2) for a in heads), scale=1, window=window).swapaxes(1, 2)

    wide_q, wide_k, wide_v = (array.astype(jnp.float32).swapaxes(1, 2) for array in (q, k, v))
    y = run_passes(Passes(forward, backward, plain), (wide_q * scale, wide_k, wide_v), None)
    return y.swapaxes(1, 2).astype(q.dtype)


def _cudnn_applies(q: jax.Array) -> bool:
    """cuDNN's fused attention takes 16-bit floats, from Ampere on, in heads of certain sizes."""
    capability, size = compute_capability(), q.shape[-1]
    largest = 256 if capability >= 9 else 128
    return capability >= 8 and q.dtype.itemsize == 2 and size % 8 == 0 and size <= largest


def causal_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, backend: str,
    scale: float | None = None, window: int = _NO_WINDOW,
) -> jax.Array:  # fmt: skip
    """softmax(scale · q·kᵀ)·v over the last `window` positions, for [B, S, H, head].

    k and v may have fewer heads. The default scale is 1 / √head.
    """
    cudnn = backend != "xla" and _cudnn_applies(q)
    attend: Callable[..., jax.Array] = functools.partial(_in_xla, cudnn=cudnn)
    if choose_backend(backend, q.dtype) == "cpu":
        attend = _on_host
    attend = functools.partial(attend, scale=scale or q.shape[-1] ** -0.5, window=window)
    mesh = current_mesh()
    if mesh is not None:  # The compiler cannot split a kernel, so give each device its own heads.
        spec = fitting_spec(mesh, k.shape, TOKEN_AXES, (), ("model",))
        # cuDNN's primitives do not say over which axes their results vary.
        attend = jax.shard_map(attend, in_specs=spec, out_specs=spec, check_vma=not cudnn)
    return attend(q, k, v)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int, backend: str, *, rngs: nnx.Rngs) -> None:
        self.config, self.backend = config, backend
        self.window = config.window(layer) or _NO_WINDOW
        d_model, size = config.d_model, config.head_size
        wide, narrow = config.num_heads * size, config.kv_heads * size
        self.queries = random_param(rngs, wide, d_model)
        self.keys = random_param(rngs, narrow, d_model)
        self.values = random_param(rngs, narrow, d_model)
        self.out = random_param(rngs, d_model, wide)

        def bias(width: int, wanted: bool) -> nnx.Param | None:
            return nnx.Param(jnp.zeros(width, jnp.float32)) if wanted else None

        def norm(width: int) -> RMSNorm | None:
            normed = {"none": 0, "head": size, "all_heads": width}[config.qk_norm]
            return RMSNorm(normed, config.norm_eps) if normed else None

        self.query_bias, self.key_bias, self.value_bias = (
            bias(width, config.qkv_bias) for width in (wide, narrow, narrow)
        )
        self.out_bias = bias(d_model, config.out_bias)
        self.query_norm, self.key_norm = norm(wide), norm(narrow)

    def _into_heads(self, x: jax.Array, bias: nnx.Param | None, norm: RMSNorm | None) -> jax.Array:
        x, rows, clip = _add(x, bias), x.shape[:2], self.config.clip_qkv
        if norm is not None:
            x = norm(x.reshape(*rows, -1, norm.scale.shape[0]))
        return (jnp.clip(x, -clip, clip) if clip else x).reshape(*rows, -1, self.config.head_size)

    def __call__(
        self, x: jax.Array, rotation: Rotation, past: tuple[LayerCache, Places] | None = None
    ) -> tuple[jax.Array, LayerCache | None]:
        """[B, S, D] -> [B, S, D]. With a `past`, B is 1, and the longer cache is returned too."""
        q, k, v = linear(x, self.queries, self.keys, self.values, backend=self.backend)
        q = rotate(self._into_heads(q, self.query_bias, self.query_norm), rotation)
        k = rotate(self._into_heads(k, self.key_bias, self.key_norm), rotation)
        v = self._into_heads(v, self.value_bias, None)
        scale = self.config.score_scale
        if past is None:
            y, cache = causal_attention(q, k, v, self.backend, scale, self.window), None
        else:
            y, cache = cached_attention((q, k, v), *past, scale, self.window, self.backend)
        (y,) = linear(y.reshape(*x.shape[:2], -1), self.out, backend=self.backend)
        return _add(y, self.out_bias), cache


def _add(x: jax.Array, bias: nnx.Param | None) -> jax.Array:
    return x if bias is None else x + jnp.broadcast_to(bias[...].astype(x.dtype), x.shape)
