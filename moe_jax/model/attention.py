"""Causal grouped-query attention with rotary positions."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.config import ModelConfig
from moe_jax.experts.apply import choose_backend, compute_capability
from moe_jax.kernels.derivative import Passes, run_passes
from moe_jax.kernels.host import host_call
from moe_jax.model.layers import linear, random_param
from moe_jax.parallel.sharding import TOKEN_AXES, current_mesh, fitting_spec


def rotary_frequencies(head_size: int, theta: float) -> np.ndarray:
    """[head_size / 2] radians per position (Su et al., arXiv:2104.09864)."""
    return (theta ** -(np.arange(0, head_size, 2) / head_size)).astype(np.float32)


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """Rotates x [B, S, H, head] by position, pairing each value with the one half a head away."""
    positions = np.arange(x.shape[1], dtype=np.float32)
    angles = np.outer(positions, rotary_frequencies(x.shape[-1], theta))[None, :, None]
    cos, sin = np.cos(angles), np.sin(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


_Heads = tuple[jax.Array, jax.Array, jax.Array]  # q, k and v


def _host_forward(heads: _Heads, _indices: None, _save: bool) -> tuple[jax.Array, None]:
    from moe_jax.kernels import attention  # Numba is slow to import.

    return host_call(attention.forward, (heads[0],), *heads)[0], None


def _host_backward(heads: _Heads, _indices: None, _saved: None, dy: jax.Array) -> _Heads:
    from moe_jax.kernels import attention

    dq, dk, dv = host_call(attention.backward, (dy, dy, dy), *heads, dy)
    batch, key_heads, *rest = heads[1].shape
    return dq, *(d.reshape(batch, key_heads, -1, *rest).sum(2) for d in (dk, dv))


def _host_plain(heads: _Heads, _indices: None) -> jax.Array:
    q, k, v = (array.swapaxes(1, 2) for array in heads)
    return jax.nn.dot_product_attention(q, k, v, scale=1.0, is_causal=True).swapaxes(1, 2)


def _on_host(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    wide_q, wide_k, wide_v = (array.astype(jnp.float32).swapaxes(1, 2) for array in (q, k, v))
    heads = wide_q * q.shape[-1] ** -0.5, wide_k, wide_v
    y = run_passes(Passes(_host_forward, _host_backward, _host_plain), heads, None)
    return y.swapaxes(1, 2).astype(q.dtype)


def _cudnn_applies(q: jax.Array) -> bool:
    """cuDNN's fused attention takes 16-bit floats, from Ampere on, in heads of certain sizes."""
    capability, size = compute_capability(), q.shape[-1]
    largest = 256 if capability >= 9 else 128
    return capability >= 8 and q.dtype.itemsize == 2 and size % 8 == 0 and size <= largest


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, backend: str) -> jax.Array:
    """softmax(q·kᵀ / √head)·v over the past, for [B, S, H, head]. k and v may have fewer heads."""
    cudnn = backend != "xla" and _cudnn_applies(q)
    attend: Callable[..., jax.Array] = functools.partial(
        jax.nn.dot_product_attention, is_causal=True, implementation="cudnn" if cudnn else "xla"
    )
    if choose_backend(backend, q.dtype) == "cpu":
        attend = _on_host
    mesh = current_mesh()
    if mesh is not None:  # The compiler cannot split a kernel, so give each device its own heads.
        spec = fitting_spec(mesh, k.shape, TOKEN_AXES, (), ("model",))
        # cuDNN's primitives do not say over which axes their results vary.
        attend = jax.shard_map(attend, in_specs=spec, out_specs=spec, check_vma=not cudnn)
    return attend(q, k, v)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, backend: str, *, rngs: nnx.Rngs) -> None:
        self.config, self.backend = config, backend
        d_model, size = config.d_model, config.head_size
        self.queries = random_param(rngs, d_model, config.num_heads * size)
        self.keys = random_param(rngs, d_model, config.kv_heads * size)
        self.values = random_param(rngs, d_model, config.kv_heads * size)
        self.out = random_param(rngs, config.num_heads * size, d_model)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[B, S, D] -> [B, S, D]."""
        config = self.config
        q, k, v = (
            linear(x, weight).reshape(*x.shape[:2], -1, config.head_size)
            for weight in (self.queries, self.keys, self.values)
        )
        q, k = rotate(q, config.rope_theta), rotate(k, config.rope_theta)
        heads = causal_attention(q, k, v, self.backend)
        return linear(heads.reshape(*x.shape[:2], -1), self.out)
