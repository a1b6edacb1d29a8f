"""What each layer is made of, and how a config describes that."""

import dataclasses
from typing import Protocol

from flax import nnx

from moe_jax.config import FullAttention, ModelConfig, MoEConfig
from moe_jax.experts import Expert
from moe_jax.experts.forms import expert_form
from moe_jax.model.block import Block
from moe_jax.model.feed_forward import FeedForward
from moe_jax.model.mixers import AttentionSpec, DeltaSpec, LatentSpec, Mixer
from moe_jax.model.mixers.rope import Rope
from moe_jax.model.moe import MoE


class MixerSpec(Protocol):
    """The settings of one layer's mixer."""

    def build(self, backend: str, rngs: nnx.Rngs) -> Mixer: ...


@dataclasses.dataclass(frozen=True)
class DenseSpec:
    """The settings of a dense feed-forward block."""

    form: Expert
    width: int


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """What one layer is made of. Each part's options belong to its own spec."""

    mixer: MixerSpec
    ffn: MoEConfig | DenseSpec

    def build(self, config: ModelConfig, backend: str, rngs: nnx.Rngs) -> Block:
        mixer = self.mixer.build(backend, rngs)
        if isinstance(self.ffn, MoEConfig):
            return Block(mixer, MoE(self.ffn, rngs=rngs), config)
        dense = FeedForward(self.ffn.form, config.d_model, self.ffn.width, backend, rngs=rngs)
        return Block(mixer, dense, config)


def _rope(config: ModelConfig, head_size: int) -> Rope:
    size = config.rope_dim or head_size
    return Rope(size, config.rope_theta, config.rope_scaling, config.rope_interleaved)


def _attention(config: ModelConfig, window: int | None) -> AttentionSpec:
    own = FullAttention() if window else config.full_attention
    head_size, kv_heads, theta = config.heads(has_window=window is not None)
    return AttentionSpec(
        d_model=config.d_model,
        num_heads=config.num_heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        rope=dataclasses.replace(_rope(config, head_size), theta=theta, share=own.rope_share),
        scale=config.attention_scale or head_size**-0.5,
        window=window,
        qkv_bias=config.qkv_bias,
        out_bias=config.out_bias,
        qk_norm=config.qk_norm,
        value_norm=config.value_norm,
        norm_eps=config.norm_eps,
        clip_qkv=config.clip_qkv,
        has_gate=config.attention_gate,
        has_sinks=config.attention_sinks,
        keys_as_values=own.keys_as_values,
    )


def _mixer(config: ModelConfig, layer: int) -> MixerSpec:
    if layer in config.delta.layers:
        return DeltaSpec(d_model=config.d_model, sizes=config.delta, norm_eps=config.norm_eps)
    if not config.latent.kv_rank:
        return _attention(config, config.window(layer))
    return LatentSpec(
        d_model=config.d_model,
        num_heads=config.num_heads,
        head_size=config.head_size,
        value_size=config.value_size,
        kv_rank=config.latent.kv_rank,
        query_rank=config.latent.query_rank,
        rope=_rope(config, config.head_size),
        scale=config.score_scale,
    )


def layer_specs(config: ModelConfig, moe: MoEConfig) -> list[LayerSpec]:
    """The layers that a config describes."""
    dense = DenseSpec(expert_form(moe), config.d_dense)
    sparse = dataclasses.replace(moe, d_model=config.d_model)
    return [
        LayerSpec(_mixer(config, layer), dense if layer in config.dense_layers else sparse)
        for layer in range(config.num_layers)
    ]
