"""Causal attention over whole sequences, on each backend."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from moe_jax.kernels.backends import choose_backend, uses_cudnn_attention
from moe_jax.kernels.derivative import Passes, run_passes
from moe_jax.kernels.products import precision_for
from moe_jax.kernels.varying import vary_like
from moe_jax.parallel.sharding import TOKEN_AXES, current_mesh, fitting_spec

NO_WINDOW = 1 << 30

type _Inputs = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]  # q, k, v and any sinks
type _Saved = tuple[jax.Array, jax.Array] | None  # With sinks: the output, and their weights.


def _first_keys(q: jax.Array, window: int, positions: jax.Array | None) -> jax.Array:
    """[B, S] the first key that each query sees."""
    places = jnp.broadcast_to(jnp.arange(q.shape[1], dtype=jnp.int32), q.shape[:2])
    return places - jnp.minimum(places if positions is None else positions, window - 1)


def _visible(first_keys: jax.Array) -> jax.Array:
    """[B, 1, queries, keys]"""
    places = jnp.arange(first_keys.shape[1])
    keys = places[None, None, None]
    return (first_keys[:, None, :, None] <= keys) & (keys <= places[None, None, :, None])


def _with_sinks(
    q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array, first_keys: jax.Array
) -> jax.Array:
    batch, length, kv_heads, size = k.shape
    grouped = q.reshape(batch, length, kv_heads, -1, size)
    scores = jnp.einsum("btkgd,bskd->bkgts", grouped, k, preferred_element_type="f")
    scores = jnp.where(_visible(first_keys)[:, None], scores, -jnp.inf)
    log_totals = jnp.logaddexp(
        jax.nn.logsumexp(scores, -1, keepdims=True), sinks.reshape(1, kv_heads, -1, 1, 1)
    )
    weights = jnp.exp(scores - log_totals).astype(v.dtype)
    return jnp.einsum("bkgts,bskd->btkgd", weights, v).reshape(q.shape)


def _in_xla(
    inputs: _Inputs, positions: jax.Array | None, scale: float, window: int, cudnn: bool = False
) -> jax.Array:
    q, k, v, sinks = inputs
    first_keys = _first_keys(q, window, positions)
    with jax.default_matmul_precision(precision_for(q.dtype)):
        if sinks is not None:
            return _with_sinks(q * scale, k, v, sinks, first_keys)
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            scale=scale,
            mask=None if positions is None else _visible(first_keys),
            is_causal=True,
            local_window_size=(window - 1, 0) if window < q.shape[1] else None,
            implementation="cudnn" if cudnn else "xla",
        )


def _in_cpu_kernel(
    inputs: _Inputs, positions: jax.Array | None, scale: float, window: int
) -> jax.Array:
    from moe_jax.kernels.cpu import attention  # Numba is slow to import.

    def forward(own: _Inputs, first_keys: jax.Array, _save: bool) -> tuple[jax.Array, _Saved]:
        y, sunk = attention.forward(*own, first_keys)
        return y, None if own[3] is None else (y, sunk)

    def backward(own: _Inputs, first_keys: jax.Array, saved: _Saved, dy: jax.Array) -> _Inputs:
        d_sinks = None
        if saved is not None:
            y, sunk = saved
            d_sinks = -jnp.sum(sunk * jnp.sum(y * dy, -1), (0, 2))
        return *attention.backward(*own, first_keys, dy), d_sinks

    def plain(own: _Inputs, first_keys: jax.Array) -> jax.Array:
        q, k, v = (array.swapaxes(1, 2) for array in own[:3])
        reach = jnp.arange(q.shape[1])[None] - first_keys
        return _in_xla((q, k, v, own[3]), reach, 1, NO_WINDOW).swapaxes(1, 2)

    q, k, v = (array.astype(jnp.float32).swapaxes(1, 2) for array in inputs[:3])
    by_head = (q * scale, k, v, vary_like(inputs[3], q))
    first_keys = vary_like(_first_keys(inputs[0], window, positions), q)
    y = run_passes(Passes(forward, backward, plain), by_head, first_keys)
    return y.swapaxes(1, 2).astype(inputs[0].dtype)


def causal_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    backend: str,
    scale: float | None = None,
    window: int = NO_WINDOW,
    sinks: jax.Array | None = None,
    positions: jax.Array | None = None,
) -> jax.Array:
    """softmax(scale · q·kᵀ)·v over the last `window` positions, for [B, S, H, head].

    k and v may have fewer heads. The default scale is 1 / √head. `sinks` [H] are one more logit in
    each head's softmax, whose value is zero. With `positions` [B, S], a query sees only its own
    document, which begins at position 0.
    """
    cudnn = sinks is None and uses_cudnn_attention(backend, q.dtype, q.shape[-1])
    attend: Callable[..., jax.Array] = functools.partial(_in_xla, cudnn=cudnn)
    if choose_backend(backend, q.dtype) == "cpu":
        attend = _in_cpu_kernel
    attend = functools.partial(attend, scale=scale or q.shape[-1] ** -0.5, window=window)
    mesh = current_mesh()
    if mesh is not None:  # The compiler cannot split a kernel, so give each device its own heads.
        spec = fitting_spec(mesh, k.shape, TOKEN_AXES, (), ("model",))
        specs = (spec, spec, spec, PartitionSpec(spec[2])), PartitionSpec(spec[0])
        # cuDNN's primitives do not say over which axes their results vary.
        attend = jax.shard_map(attend, in_specs=specs, out_specs=spec, check_vma=not cudnn)
    return attend((q, k, v, sinks), positions)
