"""The Mixture-of-Experts feed-forward block."""

import dataclasses
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from moe_jax.config import MoEConfig
from moe_jax.experts.apply import for_inputs
from moe_jax.experts.forms import expert_form
from moe_jax.experts.params import ExpertParams
from moe_jax.experts.placement import Placement
from moe_jax.experts.provider import Provider, apply_provided, is_for_inference
from moe_jax.model.adapted_experts import apply_adapted
from moe_jax.model.feed_forward import Experts, FeedForward
from moe_jax.model.layers import RMSNorm, linear, normalised, random_param, scale_param, scaled
from moe_jax.model.router import make_router
from moe_jax.parallel import apply_experts_sharded
from moe_jax.parallel.sharding import with_auto_axes
from moe_jax.routing import Controls, Routing
from moe_jax.routing.record import routing_specs


class RoutingOptions(TypedDict, total=False):
    """The options of `moe_jax.routing.route`."""

    mask: jax.Array | None
    key: jax.Array | None
    step: ArrayLike
    noise: ArrayLike | None
    controls: Controls | None


class MoE(nnx.Module):
    """A drop-in feed-forward block: `layer(x)` maps [..., D] to [..., D].

    A call changes no state, and `forward` returns the router's losses as values, so none is lost
    under `scan` or `remat`.

    Attributes:
        router: the `Router` that the config names.
        experts: the routed experts' weights.
    """

    def __init__(self, config: MoEConfig, *, rngs: nnx.Rngs) -> None:
        form = expert_form(config)
        self.config = config
        self.router = make_router(config, rngs)
        self.experts = Experts(form, config.d_model, config.d_expert, config.num_experts, rngs)
        self.shared = (
            FeedForward(form, config.d_model, config.shared_width, config.backend, rngs=rngs)
            if config.shared_width
            else None
        )
        self.shared_gate = (
            random_param(rngs, (1, config.d_model), "dense", (None, "embed"))
            if config.shared_width and config.gate_shared
            else None
        )
        eps = config.branch_norm_eps
        shared_eps = eps if config.shared_width else None
        self.expert_input_scale = scale_param(config.d_model) if eps else None
        self.expert_output_norm = RMSNorm(config.d_model, eps) if eps else None
        self.shared_input_scale = scale_param(config.d_model) if shared_eps else None
        self.shared_output_norm = RMSNorm(config.d_model, shared_eps) if shared_eps else None

    def expert_inputs(self, x: jax.Array) -> jax.Array:
        """What the routed experts take, for the block's input x."""
        return scaled(x, self.expert_input_scale)

    def __call__(self, x: jax.Array, **options: Unpack[RoutingOptions]) -> jax.Array:
        """The output of `forward` alone."""
        return self.forward(x, **options)[0]

    @jax.jit
    def forward(
        self, x: jax.Array, *, placement: Placement | None = None, **options: Unpack[RoutingOptions]
    ) -> tuple[jax.Array, Routing]:
        """The output and its routing record: `route`, and then `combine`.

        The options are `mask`, `key`, `step`, `noise` and `controls`, as for
        `moe_jax.routing.route`.
        """
        d_model = self.config.d_model
        if x.shape[-1:] != (d_model,) or not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(f"x must be floats [..., {d_model}], got {x.dtype} {x.shape}")

        def both_steps(
            layer: MoE, x: jax.Array, placement: Placement | None, options: RoutingOptions
        ) -> tuple[jax.Array, Routing]:
            routing = layer.route(x, **options)
            return layer.combine(x, routing, mask=options.get("mask"), placement=placement)

        tokens = PartitionSpec(*jax.typeof(x).sharding.spec[:-1])
        specs = (tokens, routing_specs(tokens))
        return with_auto_axes(both_steps, specs)(self, x, placement, options)

    def route(self, x: jax.Array, **options: Unpack[RoutingOptions]) -> Routing:
        """The first step: which experts each token gets, and with what gates."""
        return self.router(x, **options)

    def combine(
        self,
        x: jax.Array,
        routing: Routing,
        *,
        mask: jax.Array | None = None,
        placement: Placement | None = None,
        provider: Provider | None = None,
    ) -> tuple[jax.Array, Routing]:
        """The second step: the gated sum of those experts' outputs, and the shared experts'.

        Args:
            x: [..., D] the tokens that were routed.
            routing: from `route`. It is returned with `computed` filled in, under a placement.
            mask: [...] False for padding.
            placement: a table that maps each chosen expert to the weights that compute it, such
                as a stand-in's. It is for inference, and has no gradient.
            provider: the routed experts' weights, in place of the layer's own.
        """
        config = self.config
        rows = self.expert_inputs(x).reshape(-1, config.d_model)
        experts = routing.experts.reshape(len(rows), routing.experts.shape[-1])
        gates = routing.gates.reshape(experts.shape)
        weights = self.experts.provider if provider is None else provider
        if provider is None and self.experts.slots is not None:
            placement = dataclasses.replace(placement or Placement(), slots=self.experts.slots[...])
        if placement is not None:
            y, computed = placement.apply(weights, rows, experts, gates, config.backend)
            routing = routing._replace(computed=computed)
        elif adapters := self.experts.adapters:
            y = apply_adapted(self.experts.params, adapters, rows, experts, gates, config.backend)
        elif is_for_inference(weights):
            y, _ = apply_provided(weights, rows, experts, gates, config.backend)
        else:
            assert isinstance(weights, ExpertParams)
            weights = for_inputs(weights, x.dtype)
            y = apply_experts_sharded(weights, rows, experts, gates, config.backend)
        y = normalised(y.reshape(x.shape), self.expert_output_norm)
        return y if self.shared is None else y + self._shared_output(x, mask), routing

    def _shared_output(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        assert self.shared is not None
        is_real = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask)
        x = jnp.where(is_real[..., None], x, 0)  # Padding may hold NaN.
        y = normalised(self.shared(scaled(x, self.shared_input_scale)), self.shared_output_norm)
        if self.shared_gate is not None:
            y *= jax.nn.sigmoid(linear(x, self.shared_gate, backend=self.config.backend)[0])
        return jnp.where(is_real[..., None], y, 0)

    def update_bias(self, load: jax.Array, even_bias: jax.Array | None = None) -> None:
        """Takes one step of loss-free balancing, if it is on, from a training step's load [E].

        Quantile balancing also needs the `even_bias` of that step's routing record.
        """
        self.router.update_bias(load)
        if self.config.bias_update == "quantile":
            if even_bias is None:
                raise ValueError("quantile balancing needs update_bias(load, routing.even_bias)")
            self.router.move_bias_towards(even_bias)
