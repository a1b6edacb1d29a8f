"""Multi-head latent attention (DeepSeek-V2, arXiv:2405.04434).

A token's keys and values are all projections of one small *latent*, beside a rotated key that the
heads share. Only those two are cached. To attend to them as they are, inference moves the keys'
projection onto the queries, and applies that of the values after the sum.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from moe_jax.kernels.backends import needs_static_attention
from moe_jax.kernels.products import precision_for
from moe_jax.model.layers import RMSNorm, linear, linear_by_head, random_param
from moe_jax.model.mixers.causal import NO_WINDOW, causal_attention
from moe_jax.model.mixers.mixer import Mixer, or_counted
from moe_jax.model.mixers.paged import paged_attention
from moe_jax.model.mixers.rope import Rope
from moe_jax.model.mixers.state import Places, State, StateSpec
from moe_jax.parameters import Axis, update_info

_NORM_EPS = 1e-6  # In every published model, whatever the other norms have.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """One layer's latent attention. The last `rope.size` values of a query or a key are rotated."""

    d_model: int
    num_heads: int
    head_size: int
    value_size: int
    kv_rank: int
    query_rank: int | None
    rope: Rope
    scale: float

    @property
    def unrotated_size(self) -> int:
        return self.head_size - self.rope.size

    @property
    def cached_size(self) -> int:
        return self.kv_rank + self.rope.size

    def build(self, backend: str, rngs: nnx.Rngs) -> LatentAttention:
        return LatentAttention(self, backend, rngs=rngs)


class _Projections(NamedTuple):
    plain_queries: jax.Array  # [B, S, H, unrotated]
    rotated_queries: jax.Array  # [B, S, H, rope]
    latent: jax.Array  # [B, S, 1, kv_rank]
    rotated_key: jax.Array  # [B, S, 1, rope]


class LatentAttention(Mixer):
    """The mixer that a `LatentSpec` describes.

    Attributes:
        latent: [kv_rank + rope, D] gives the latent and the shared key.
        keys: [H · kv_rank, unrotated] for each head, takes a query into the latent's space. Its
            transpose gives that head's key.
        values: [H · value_size, kv_rank]
    """

    def __init__(self, spec: LatentSpec, backend: str, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.backend = backend
        heads = spec.num_heads
        rank = spec.query_rank

        def matrix(out: int, depth: int, *axes: Axis, std: float | None = None) -> nnx.Param:
            return random_param(rngs, (out, depth), "mixer", axes, std)

        self.query_latent = matrix(rank, spec.d_model, None, "embed") if rank else None
        self.query_norm = RMSNorm(rank, _NORM_EPS) if rank else None
        self.queries = matrix(heads * spec.head_size, rank or spec.d_model, "heads", "embed")
        self.latent = matrix(spec.cached_size, spec.d_model, None, "embed")
        self.latent_norm = RMSNorm(spec.kv_rank, _NORM_EPS)
        self.keys = matrix(
            heads * spec.kv_rank, spec.unrotated_size, "heads", "embed", std=spec.kv_rank**-0.5
        )
        self.values = matrix(heads * spec.value_size, spec.kv_rank, "heads", "embed")
        for own in (self.keys, self.values):  # Checkpoints join the two, with the keys transposed.
            update_info(own, takes_adapter=False)
        self.out = matrix(spec.d_model, heads * spec.value_size, "embed", "heads")

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec(per_token=((1, self.spec.cached_size),))

    def reads_whole_table(self, dtype: DTypeLike) -> bool:
        spec = self.spec
        return needs_static_attention(self.backend, dtype, spec.cached_size, spec.num_heads)

    def mixing_flops(self, seq_len: int) -> float:
        spec = self.spec
        return (seq_len + 1) * spec.num_heads * (spec.head_size + spec.value_size)

    def _project(self, x: jax.Array, positions: jax.Array, length: int = 0) -> _Projections:
        spec = self.spec
        first = self.queries if self.query_latent is None else self.query_latent
        q, compressed = linear(x, first, self.latent, backend=self.backend)
        if self.query_norm is not None:
            (q,) = linear(self.query_norm(q), self.queries, backend=self.backend)
        q = q.reshape(*x.shape[:2], spec.num_heads, spec.head_size)
        plain, rotated = jnp.split(q, [spec.unrotated_size], axis=-1)
        latent, key = jnp.split(compressed[:, :, None], [spec.kv_rank], axis=-1)
        rotated, key = spec.rope(rotated, key, positions, length)
        return _Projections(plain, rotated, self.latent_norm(latent), key)

    def _output(self, heads: jax.Array) -> jax.Array:
        return linear(heads.reshape(*heads.shape[:2], -1), self.out, backend=self.backend)[0]

    def __call__(self, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        spec = self.spec
        batch, length, _ = x.shape
        plain, rotated, latent, key = self._project(x, or_counted(positions, length), length)
        (v,) = linear(latent, self.values, backend=self.backend)
        by_head = self.keys[...].astype(x.dtype).reshape(spec.num_heads, spec.kv_rank, -1)
        k = jnp.einsum("bsr,hrd->bshd", latent[:, :, 0], by_head, precision=precision_for(x.dtype))
        heads = (
            jnp.concatenate([plain, rotated], -1),
            jnp.concatenate([k, jnp.broadcast_to(key, rotated.shape)], -1),
            v.reshape(batch, length, spec.num_heads, -1),
        )
        size = max(spec.head_size, spec.value_size)  # The kernels take one size for all three.
        q, k, v = (jnp.pad(own, [(0, 0)] * 3 + [(0, size - own.shape[-1])]) for own in heads)
        y = causal_attention(q, k, v, self.backend, spec.scale, positions=positions)
        return self._output(y[..., : spec.value_size])

    def extend(self, x: jax.Array, state: State, places: Places) -> tuple[jax.Array, State]:
        spec = self.spec
        plain, rotated, latent, key = (
            own[0] for own in self._project(x, jnp.asarray(places.positions))
        )
        state = state.write_pages(places, jnp.concatenate([latent, key], -1))
        q = jnp.concatenate([linear_by_head(plain, self.keys, self.backend), rotated], -1)
        (latents,) = state.paged
        as_keys_and_values = state._replace(paged=(latents, latents))
        y = paged_attention(q * spec.scale, as_keys_and_values, places, NO_WINDOW, self.backend)
        heads = linear_by_head(y[..., : spec.kv_rank], self.values, self.backend)
        return self._output(heads[None]), state
