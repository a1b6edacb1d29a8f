"""A decoder-only transformer whose feed-forward blocks are dense or MoE, layer by layer."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import require
from moe_jax.experts.rows import as_bits
from moe_jax.model.depth import BlockInputs, run_blocks
from moe_jax.model.layers import RMSNorm, random_param, wide_linear
from moe_jax.model.moe import MoE, RoutingOptions
from moe_jax.model.specs import LayerSpec, layer_specs
from moe_jax.parallel.sharding import NO_MESH, gathered, split_by_token, with_auto_axes
from moe_jax.quantization import is_quantized
from moe_jax.routing import Controls, Routing
from moe_jax.routing.record import routing_specs
from moe_jax.trees import Array


class Output(NamedTuple):
    logits: jax.Array  # [B, S, V] float32
    routing: Routing | None  # Stacked over the MoE layers; None if there are none.


def _check_tokens(tokens: Array, vocab_size: int) -> None:
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be integers [B, S], got {tokens.dtype} {tokens.shape}")
    if isinstance(tokens, jax.core.Tracer):
        return
    if isinstance(tokens, np.ndarray) or tokens.is_fully_addressable:
        values = np.asarray(tokens)
        if values.min() < 0 or int(values.max()) >= vocab_size:
            raise ValueError(
                f"tokens must be in [0, {vocab_size}), got {values.min()} to {values.max()}"
            )


def _check_replay(experts: Array, tokens: Array, layers: int, moe: MoEConfig) -> None:
    shape = (*tokens.shape, layers, moe.top_k)
    if experts.shape != shape or not jnp.issubdtype(experts.dtype, jnp.signedinteger):
        raise ValueError(
            f"replay must be integers [B, S, MoE layers, k], {shape}; "
            f"got {experts.dtype} {experts.shape}"
        )
    if not isinstance(experts, np.ndarray):
        return
    if np.any((experts < -1) | (experts >= moe.num_experts)):
        raise ValueError(f"replay must hold -1 or experts below {moe.num_experts}")
    in_order = np.sort(experts)
    if np.any((np.diff(in_order) == 0) & (in_order[..., 1:] >= 0)):
        raise ValueError("replay gives a token the same expert twice")


class Transformer(nnx.Module):
    """`model(tokens).logits` maps integers [B, S] to next-token logits [B, S, V].

    Args:
        config: every setting except those of the MoE blocks.
        moe: the MoE blocks.
        rngs: for the first weights.
        layers: a spec for each layer. By default, those that the two configs describe.
    """

    def __init__(
        self,
        config: ModelConfig,
        moe: MoEConfig,
        *,
        rngs: nnx.Rngs,
        layers: Sequence[LayerSpec] | None = None,
    ) -> None:
        self.config = config
        self.moe = dataclasses.replace(moe, d_model=config.d_model)
        layers = layer_specs(config, moe) if layers is None else layers
        sparse = [i for i, layer in enumerate(layers) if isinstance(layer.ffn, MoEConfig)]
        require(
            len(layers) == config.num_layers and sparse == config.moe_layers,
            "the layer specs must agree with model.num_layers and model.dense_layers",
        )
        table = (config.vocab_size, config.d_model)
        std = config.d_model**-0.5
        self.embedding = random_param(
            rngs, table, "embedding", ("vocab", "embed"), std if config.tie_embeddings else 1.0
        )
        self.blocks = nnx.List(layer.build(config, moe.backend, rngs) for layer in layers)
        self.norm = RMSNorm(config.d_model, config.norm_eps)
        self.head = (
            None
            if config.tie_embeddings
            else random_param(rngs, table, "head", ("vocab", "embed"), 0.5 * std)
        )

    @property
    def moe_layers(self) -> dict[int, MoE]:
        """The MoE blocks by layer number, in the order of the routing record."""
        return {i: block.ffn for i, block in enumerate(self.blocks) if isinstance(block.ffn, MoE)}

    def without_blocks(self) -> Self:
        """Just what `embed` and `unembed` need. It shares those weights."""
        ends = copy.copy(self)
        ends.blocks = nnx.List()
        return ends

    def __call__(
        self,
        tokens: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        key: jax.Array | None = None,
        step: ArrayLike = 0,
        noise: ArrayLike | None = None,
        controls: Controls | None = None,
        positions: ArrayLike | None = None,
        replay: ArrayLike | None = None,
    ) -> Output:
        """Returns the `logits`, and the `routing` record of all MoE layers.

        Args:
            tokens: [B, S] integers.
            lengths: [B] real tokens per row. The rest of a row is padding and is not routed.
            key: a random key in training, None in evaluation.
            step: the training step, by which router noise decays.
            noise: overrides the scheduled scale of that noise. Its learned factor still applies.
            controls: limits on every layer's routing.
            positions: [B, S] for rows that pack several documents: each token's position within
                its own, from 0. No attention or recurrent state then crosses between them.
            replay: [B, S, MoE layers, k] the experts that each token gets, as a trace or a server
                has recorded them. Their gates are computed anew. Where all k are -1, the router
                chooses.
        """
        ids = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
        _check_tokens(ids, self.config.vocab_size)
        mask = None
        if lengths is not None:
            mask = jnp.arange(ids.shape[1])[None] < jnp.asarray(lengths)[:, None]
        options = RoutingOptions(mask=mask, key=key, step=step, noise=noise, controls=controls)
        inputs = BlockInputs(options)
        if positions is not None:
            inputs = inputs._replace(positions=jnp.broadcast_to(jnp.asarray(positions), ids.shape))
        if replay is not None:
            experts = replay if isinstance(replay, jax.Array) else np.asarray(replay)
            _check_replay(experts, ids, len(self.moe_layers), self.moe)
            by_layer = jnp.moveaxis(jnp.asarray(experts, jnp.int32), 2, 0)
            inputs = inputs._replace(by_layer=Controls(replayed=by_layer))
        rows = jax.typeof(ids).sharding.spec[0]
        records = routing_specs(PartitionSpec(None, rows)) if self.moe_layers else None
        specs = Output._make((PartitionSpec(rows), records))
        return with_auto_axes(Transformer._forward, specs)(self, ids.astype(np.int32), inputs)

    @jax.jit
    def _forward(self, tokens: jax.Array, inputs: BlockInputs) -> Output:
        x, routing = run_blocks(self.config, inputs, self.embed(tokens), list(self.blocks))
        return Output(self.unembed(x), routing)

    def embed(self, tokens: jax.Array) -> jax.Array:
        """[B, S] -> [B, S, D], the first block's input."""
        table = gathered(self.embedding)[...]
        rows = table.rows(tokens) if is_quantized(table) else _rows(table, tokens)
        x = rows.astype(self.config.dtype).reshape(*tokens.shape, -1)
        return split_by_token(x * self.config.embedding_scale)

    def unembed(self, x: jax.Array) -> jax.Array:
        """The last block's output [B, S, D] -> float32 logits [B, S, V]."""
        head = gathered(self.embedding if self.head is None else self.head)
        (logits,) = wide_linear(self.norm(x), head, backend=self.moe.backend)
        logits /= self.config.logit_divisor
        cap = self.config.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits


def model_shapes(config: ModelConfig, moe: MoEConfig) -> Transformer:
    """A model whose leaves are only shapes and dtypes."""
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return jax.eval_shape(lambda: Transformer(config, moe, rngs=nnx.Rngs(0)))


@jax.custom_jvp
def _rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(as_bits(table), indices, axis=0).view(table.dtype)


_rows.defjvps(lambda tangent, _, __, indices: jnp.take(tangent, indices, axis=0), None)
