"""A decoder-only transformer whose feed-forward blocks are dense or MoE, layer by layer."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.experts.rows import as_bits
from moe_jax.int8 import converted
from moe_jax.model.attention import Attention
from moe_jax.model.cache import LayerCache, Places
from moe_jax.model.layers import RMSNorm, SwiGLU, linear, random_param, reads_in_place
from moe_jax.model.moe import MoE
from moe_jax.model.rotary import Rotation, rotation
from moe_jax.parallel.sharding import gathered, split_by_token, with_auto_axes
from moe_jax.routing import KEEP_ROUTING, Controls, Routing
from moe_jax.routing.record import routing_specs


class Output(NamedTuple):
    logits: jax.Array  # [B, S, V] float32
    routing: Routing | None  # Stacked over the MoE layers; None if there are none.


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, moe: MoEConfig, layer: int, *, rngs: nnx.Rngs) -> None:
        self.residual_scale = config.residual_scale
        self.attention_norm = RMSNorm(config.d_model, config.norm_eps)
        self.attention = Attention(config, layer, moe.backend, rngs=rngs)
        self.ffn_norm = RMSNorm(config.d_model, config.norm_eps)
        self.ffn = (
            SwiGLU(config.d_model, config.d_dense, moe.backend, rngs=rngs)
            if layer in config.dense_layers
            else MoE(moe, rngs=rngs)
        )

    @jax.jit  # Layers that are alike are traced once.
    def __call__(
        self, x: jax.Array, rotation: Rotation, **options: Any
    ) -> tuple[jax.Array, Routing | None]:
        block = gathered(self)
        return block.feed(block.attend(x, rotation)[0], **options)

    def add(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return split_by_token(x + self.residual_scale * y)

    def attend(
        self, x: jax.Array, rotation: Rotation, past: tuple[LayerCache, Places] | None = None
    ) -> tuple[jax.Array, LayerCache | None]:
        y, cache = self.attention(self.attention_norm(x), rotation, past)
        return self.add(x, y), cache

    def feed(self, x: jax.Array, **options: Any) -> tuple[jax.Array, Routing | None]:
        if isinstance(self.ffn, MoE):
            y, routing = self.ffn.forward(self.ffn_norm(x), **options)
        else:
            y, routing = self.ffn(self.ffn_norm(x)), None
        return self.add(x, y), routing


class Transformer(nnx.Module):
    """`model(tokens).logits` maps integers [B, S] to next-token logits [B, S, V]."""

    def __init__(self, config: ModelConfig, moe: MoEConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.moe = dataclasses.replace(moe, d_model=config.d_model)
        vocab, d_model, tied = config.vocab_size, config.d_model, config.tie_embeddings
        self.embedding = random_param(rngs, vocab, d_model, std=d_model**-0.5 if tied else 1.0)
        self.blocks = nnx.List(
            Block(config, self.moe, layer, rngs=rngs) for layer in range(config.num_layers)
        )
        self.norm = RMSNorm(d_model, config.norm_eps)
        self.head = None if tied else random_param(rngs, vocab, d_model, std=0.5 * d_model**-0.5)

    @property
    def moe_layers(self) -> dict[int, MoE]:
        """The MoE blocks by layer number, in the order of the routing record."""
        return {i: block.ffn for i, block in enumerate(self.blocks) if isinstance(block.ffn, MoE)}

    def __call__(
        self,
        tokens: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        key: jax.Array | None = None,
        step: ArrayLike = 0,
        noise: ArrayLike | None = None,
        controls: Controls | None = None,
    ) -> Output:
        """Runs the model.

        Args:
            tokens: [B, S] integers.
            lengths: [B] real tokens per row. The rest of a row is padding and is not routed.
            key: a random key in training, None in evaluation.
            step: the training step, by which router noise decays.
            noise: the noise's scale before its learned factor, in place of that decay.
            controls: limits on every layer's routing.
        """
        ids = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
        vocab = self.config.vocab_size
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"tokens must be integers [B, S], got {ids.dtype} {ids.shape}")
        if isinstance(ids, np.ndarray) or (
            not isinstance(ids, jax.core.Tracer) and ids.is_fully_addressable
        ):
            low, high = int(np.asarray(ids).min()), int(np.asarray(ids).max())
            if low < 0 or high >= vocab:
                raise ValueError(f"tokens must be in [0, {vocab}), got {low} to {high}")
        mask = None
        if lengths is not None:
            mask = jnp.arange(ids.shape[1])[None] < jnp.asarray(lengths)[:, None]
        rows = jax.typeof(ids).sharding.spec[0]
        specs = (
            PartitionSpec(rows),
            routing_specs(PartitionSpec(None, rows)) if self.moe_layers else None,
        )
        options = {"mask": mask, "step": step, "noise": noise, "controls": controls}
        forward = with_auto_axes(Transformer._forward, Output(*specs))  # type: ignore[arg-type]
        return forward(self, ids.astype(np.int32), key, options)

    @jax.jit
    def _forward(self, tokens: jax.Array, key: jax.Array | None, options: dict[str, Any]) -> Output:
        config, length = self.config, tokens.shape[1]
        x, turn = self.embed(tokens), rotation(config, jnp.arange(length), length)
        run = (
            jax.checkpoint(Block.__call__, policy=KEEP_ROUTING) if config.remat else Block.__call__
        )
        records = []
        for layer, block in enumerate(self.blocks):
            layer_key = None if key is None else jax.random.fold_in(key, layer)
            x, routing = run(block, x, turn, key=layer_key, **options)
            if routing is not None:
                records.append(routing)
        stacked = jax.tree.map(lambda *r: jnp.stack(r), *records) if records else None
        return Output(self.unembed(x), stacked)

    def embed(self, tokens: jax.Array) -> jax.Array:
        """[B, S] -> [B, S, D], the first block's input."""
        table = gathered({"embedding": self.embedding})["embedding"][...]
        x = converted(_rows(table, tokens), self.config.dtype)
        return split_by_token(x * self.config.embedding_scale)

    def unembed(self, x: jax.Array) -> jax.Array:
        """The last block's output [B, S, D] -> float32 logits [B, S, V]."""
        head = gathered({"head": self.embedding if self.head is None else self.head})["head"]
        x = self.norm(x)
        if reads_in_place(x, head[...], self.moe.backend):
            (logits,) = linear(x, head, backend=self.moe.backend)
        else:
            logits = jnp.inner(x, converted(head[...], x.dtype), preferred_element_type=jnp.float32)
        return logits / self.config.logit_divisor


def model_shapes(config: ModelConfig, moe: MoEConfig) -> Transformer:
    """A model whose leaves are only shapes and dtypes."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.eval_shape(lambda: Transformer(config, moe, rngs=nnx.Rngs(0)))


@jax.custom_jvp
def _rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(as_bits(table), indices, axis=0).view(table.dtype)


_rows.defjvps(lambda tangent, _, __, indices: jnp.take(tangent, indices, axis=0), None)
