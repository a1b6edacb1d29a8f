"""One layer of the model."""

import inspect
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.config import ModelConfig
from moe_jax.errors import require
from moe_jax.experts.placement import Placement
from moe_jax.experts.provider import Provider
from moe_jax.model.feed_forward import FeedForward
from moe_jax.model.layers import RMSNorm, normalised, scaled
from moe_jax.model.mixers import Mixer, Places, State
from moe_jax.model.moe import MoE, RoutingOptions
from moe_jax.parallel.sharding import gathered, split_by_token
from moe_jax.parameters import ParamInfo
from moe_jax.routing import Routing


class BlockOutput(NamedTuple):
    """The residual stream, the mixer's new state in inference, and an MoE block's routing."""

    x: jax.Array
    state: State | None
    routing: Routing | None


def packing(module: Callable[..., object], positions: jax.Array | None) -> dict[str, jax.Array]:
    """The argument that keeps packed documents apart. Without any, a module need not take it."""
    if positions is None:
        return {}
    parameters = inspect.signature(type(module).__call__).parameters
    takes_any = any(own.kind == own.VAR_KEYWORD for own in parameters.values())
    require(
        takes_any or "positions" in parameters,
        f"{type(module).__name__}.__call__ must take `positions`, to keep packed documents apart",
    )
    return {"positions": positions}


class Block(nnx.Module):
    """A pre-norm residual layer: x + mixer(norm(x)), and then x + ffn(norm(x)).

    The config may add a norm on each of those two outputs, and a fixed scale on the result.
    """

    def __init__(self, mixer: Mixer, ffn: MoE | FeedForward, config: ModelConfig) -> None:
        def output_norm() -> RMSNorm | None:
            return RMSNorm(config.d_model, config.norm_eps) if config.output_norms else None

        scales_its_inputs = isinstance(ffn, MoE) and ffn.config.branch_norm_eps
        self.residual_scale = config.residual_scale
        self.mixer_norm = RMSNorm(config.d_model, config.norm_eps)
        self.mixer = mixer
        self.mixer_output_norm = output_norm()
        self.ffn_norm = RMSNorm(None if scales_its_inputs else config.d_model, config.norm_eps)
        self.ffn = ffn
        self.ffn_output_norm = output_norm()
        self.scale = (
            nnx.Variable(jnp.ones(1, jnp.float32), info=ParamInfo("norm", (None,)))
            if config.layer_scales
            else None
        )

    def add(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return split_by_token(x + self.residual_scale * y.astype(x.dtype))

    def mix(
        self,
        x: jax.Array,
        past: tuple[State, Places] | None = None,
        positions: jax.Array | None = None,
    ) -> tuple[jax.Array, State | None]:
        """The block's first half."""
        inputs = self.mixer_norm(x)
        if past is None:
            y = self.mixer(inputs, **packing(self.mixer, positions))
            state = None
        else:
            y, state = self.mixer.extend(inputs, past[0], past[1].for_state(self.mixer.state_spec))
        return self.add(x, normalised(y, self.mixer_output_norm)), state

    def _finish(self, x: jax.Array, ffn_output: jax.Array) -> jax.Array:
        return scaled(self.add(x, normalised(ffn_output, self.ffn_output_norm)), self.scale)

    @jax.jit  # Layers that are alike are traced once.
    def __call__(
        self,
        x: jax.Array,
        past: tuple[State, Places] | None = None,
        placement: Placement | None = None,
        positions: jax.Array | None = None,
        **options: Unpack[RoutingOptions],
    ) -> BlockOutput:
        """Takes whole sequences [B, S, D], or with a `past` the tokens [1, T, D] of one step."""
        block = gathered(self)
        x, state = block.mix(x, past, positions) if positions is not None else block.mix(x, past)
        inputs = block.ffn_norm(x)
        if not isinstance(block.ffn, MoE):
            return BlockOutput(block._finish(x, block.ffn(inputs)), state, None)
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
        return BlockOutput(block._finish(x, y), state, routing)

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
        return BlockOutput(self._finish(x, y), None, routing)
