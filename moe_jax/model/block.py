"""One layer of the model, and the specs that layers are built from."""

import dataclasses
from typing import NamedTuple, Protocol, Unpack

import jax
from flax import nnx

from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import require
from moe_jax.experts import Expert
from moe_jax.experts.forms import expert_form
from moe_jax.experts.placement import Placement
from moe_jax.experts.provider import Provider
from moe_jax.model.feed_forward import FeedForward
from moe_jax.model.layers import RMSNorm
from moe_jax.model.mixers import AttentionSpec, Mixer, Places, State
from moe_jax.model.mixers.rope import Rope
from moe_jax.model.moe import MoE, RoutingOptions
from moe_jax.parallel.sharding import gathered, split_by_token
from moe_jax.routing import Routing


class BlockOutput(NamedTuple):
    """The residual stream, the mixer's new state in inference, and an MoE block's routing."""

    x: jax.Array
    state: State | None
    routing: Routing | None


class Block(nnx.Module):
    """A pre-norm residual layer: x + mixer(norm(x)), and then x + ffn(norm(x))."""

    def __init__(self, mixer: Mixer, ffn: MoE | FeedForward, config: ModelConfig) -> None:
        self.residual_scale = config.residual_scale
        self.mixer_norm = RMSNorm(config.d_model, config.norm_eps)
        self.mixer = mixer
        self.ffn_norm = RMSNorm(config.d_model, config.norm_eps)
        self.ffn = ffn

    def add(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return split_by_token(x + self.residual_scale * y.astype(x.dtype))

    def mix(
        self, x: jax.Array, past: tuple[State, Places] | None = None
    ) -> tuple[jax.Array, State | None]:
        """The block's first half."""
        if past is None:
            return self.add(x, self.mixer(self.mixer_norm(x))), None
        y, state = self.mixer.extend(self.mixer_norm(x), *past)
        return self.add(x, y), state

    @jax.jit  # Layers that are alike are traced once.
    def __call__(
        self,
        x: jax.Array,
        past: tuple[State, Places] | None = None,
        placement: Placement | None = None,
        **options: Unpack[RoutingOptions],
    ) -> BlockOutput:
        """Takes whole sequences [B, S, D], or with a `past` the tokens [1, T, D] of one step."""
        block = gathered(self)
        x, state = block.mix(x, past)
        inputs = block.ffn_norm(x)
        if not isinstance(block.ffn, MoE):
            return BlockOutput(block.add(x, block.ffn(inputs)), state, None)
        require(
            type(block.ffn).__call__ is MoE.__call__,
            f"{type(block.ffn).__name__} overrides __call__, which a block never calls; "
            "override route or combine",
        )
        if placement is None:  # A subclass's `forward` need not take one.
            y, routing = block.ffn.forward(inputs, **options)
        else:
            y, routing = block.ffn.forward(inputs, placement=placement, **options)
        if past is not None:
            routing = routing._replace(inputs=inputs)
        return BlockOutput(block.add(x, y), state, routing)

    def route(
        self, x: jax.Array, past: tuple[State, Places], **options: Unpack[RoutingOptions]
    ) -> BlockOutput:
        """An MoE block up to its choice of experts, for a caller that must then fetch them."""
        assert isinstance(self.ffn, MoE)
        for kind, base, method in (
            (type(self), Block, "__call__"),
            (type(self.ffn), MoE, "__call__"),
            (type(self.ffn), MoE, "forward"),
        ):
            require(
                getattr(kind, method) is getattr(base, method),
                f"{kind.__name__} overrides {method}, which the expert cache never calls; "
                "override route or combine",
            )
        x, state = self.mix(x, past)
        inputs = self.ffn_norm(x)
        return BlockOutput(x, state, self.ffn.route(inputs, **options)._replace(inputs=inputs))

    def combine(
        self,
        x: jax.Array,
        routing: Routing,
        mask: jax.Array,
        placement: Placement,
        provider: Provider,
    ) -> BlockOutput:
        """The rest of that block, from what `route` returned."""
        assert isinstance(self.ffn, MoE)
        assert routing.inputs is not None
        y, routing = self.ffn.combine(
            routing.inputs, routing, mask=mask, placement=placement, provider=provider
        )
        return BlockOutput(self.add(x, y), None, routing)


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


def layer_specs(config: ModelConfig, moe: MoEConfig) -> list[LayerSpec]:
    """The layers that a config describes."""
    attention = AttentionSpec(
        d_model=config.d_model,
        num_heads=config.num_heads,
        num_kv_heads=config.kv_heads,
        head_size=config.head_size,
        rope=Rope(config.head_size, config.rope_theta, config.rope_scaling),
        scale=config.score_scale,
        qkv_bias=config.qkv_bias,
        out_bias=config.out_bias,
        qk_norm=config.qk_norm,
        norm_eps=config.norm_eps,
        clip_qkv=config.clip_qkv,
    )
    dense = DenseSpec(expert_form(moe), config.d_dense)
    sparse = dataclasses.replace(moe, d_model=config.d_model)
    return [
        LayerSpec(
            dataclasses.replace(attention, window=config.window(layer)),
            dense if layer in config.dense_layers else sparse,
        )
        for layer in range(config.num_layers)
    ]
