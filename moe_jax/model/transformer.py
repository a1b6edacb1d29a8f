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
from moe_jax.model.attention import Attention
from moe_jax.model.layers import RMSNorm, SwiGLU, random_param
from moe_jax.model.moe import MoE
from moe_jax.parallel.sharding import gathered, split_by_token, with_auto_axes
from moe_jax.routing import KEEP_ROUTING, Controls, Routing
from moe_jax.routing.record import routing_specs


class Output(NamedTuple):
    logits: jax.Array  # [B, S, V] float32
    routing: Routing | None  # Stacked over the MoE layers; None if there are none.


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, moe: MoEConfig, dense: bool, *, rngs: nnx.Rngs) -> None:
        self.attention_norm = RMSNorm(config.d_model, config.norm_eps)
        self.attention = Attention(config, moe.backend, rngs=rngs)
        self.ffn_norm = RMSNorm(config.d_model, config.norm_eps)
        self.ffn = (
            SwiGLU(config.d_model, config.d_dense, rngs=rngs) if dense else MoE(moe, rngs=rngs)
        )

    @jax.jit  # Layers that are alike are traced once.
    def __call__(self, x: jax.Array, **options: Any) -> tuple[jax.Array, Routing | None]:
        block = gathered(self)
        x = split_by_token(x + block.attention(block.attention_norm(x)))
        if isinstance(block.ffn, MoE):
            y, routing = block.ffn.forward(block.ffn_norm(x), **options)
        else:
            y, routing = block.ffn(block.ffn_norm(x)), None
        return split_by_token(x + y), routing


class Transformer(nnx.Module):
    """`model(tokens).logits` maps integers [B, S] to next-token logits [B, S, V]."""

    def __init__(self, config: ModelConfig, moe: MoEConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.moe = dataclasses.replace(moe, d_model=config.d_model)
        vocab, d_model, tied = config.vocab_size, config.d_model, config.tie_embeddings
        self.embedding = random_param(rngs, vocab, d_model, std=d_model**-0.5 if tied else 1.0)
        self.blocks = nnx.List(
            Block(config, self.moe, layer in config.dense_layers, rngs=rngs)
            for layer in range(config.num_layers)
        )
        self.norm = RMSNorm(d_model, config.norm_eps)
        self.head = None if tied else random_param(rngs, d_model, vocab, std=0.5 * d_model**-0.5)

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
        controls: Controls | None = None,
    ) -> Output:
        """Runs the model.

        Args:
            tokens: [B, S] integers.
            lengths: [B] real tokens per row. The rest of a row is padding and is not routed.
            key: a random key in training, None in evaluation.
            step: the training step, by which router noise decays.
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
        options = {"mask": mask, "step": step, "controls": controls}
        forward = with_auto_axes(Transformer._forward, Output(*specs))  # type: ignore[arg-type]
        return forward(self, ids.astype(np.int32), key, options)

    @jax.jit
    def _forward(self, tokens: jax.Array, key: jax.Array | None, options: dict[str, Any]) -> Output:
        config = self.config
        ends = gathered({"embedding": self.embedding, "head": self.head})
        x = jnp.take(ends["embedding"][...], tokens, axis=0)
        x = split_by_token(x.astype(config.dtype))  # [B, S, D]
        run = (
            jax.checkpoint(Block.__call__, policy=KEEP_ROUTING) if config.remat else Block.__call__
        )
        records = []
        for layer, block in enumerate(self.blocks):
            layer_key = None if key is None else jax.random.fold_in(key, layer)
            x, routing = run(block, x, key=layer_key, **options)
            if routing is not None:
                records.append(routing)
        head = ends["embedding"][...].T if self.head is None else ends["head"][...]
        logits = jnp.dot(self.norm(x), head.astype(x.dtype), preferred_element_type=jnp.float32)
        return Output(logits, jax.tree.map(lambda *r: jnp.stack(r), *records) if records else None)
