"""The Mixture-of-Experts feed-forward block."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from moe_jax.config import MoEConfig
from moe_jax.experts import ExpertParams
from moe_jax.experts.apply import for_inputs
from moe_jax.experts.provider import InPlace, Provider, apply_provided
from moe_jax.int8 import is_int8
from moe_jax.model.layers import SwiGLU, linear, random_param
from moe_jax.parallel import apply_experts_sharded
from moe_jax.parallel.sharding import with_auto_axes
from moe_jax.routing import Controls, RouterParams, Routing, init_router, route, update_bias
from moe_jax.routing.record import routing_specs


class SelectionBias(nnx.Variable):
    """The bias of loss-free balancing. It is no `nnx.Param`, so no optimizer decays or moves it."""


class Router(nnx.Module):
    def __init__(self, config: MoEConfig, *, rngs: nnx.Rngs) -> None:
        weight, hidden, log_noise, bias = init_router(config, rngs.params())
        self.weight = nnx.Param(weight)
        self.hidden = None if hidden is None else nnx.Param(hidden)
        self.log_noise = None if log_noise is None else nnx.Param(log_noise)
        self.bias = None if bias is None else SelectionBias(bias)

    @property
    def params(self) -> RouterParams:
        optional = (self.hidden, self.log_noise, self.bias)
        return RouterParams(self.weight[...], *(None if v is None else v[...] for v in optional))


class Experts(nnx.Module):
    def __init__(self, config: MoEConfig, *, rngs: nnx.Rngs) -> None:
        count, d_model, width = config.num_experts, config.d_model, config.d_expert
        self.gate = random_param(rngs, count, width, d_model)
        self.up = random_param(rngs, count, width, d_model)
        self.down = random_param(rngs, count, d_model, width)

    @property
    def params(self) -> ExpertParams:
        return ExpertParams(self.gate[...], self.up[...], self.down[...])


class MoE(nnx.Module):
    """A drop-in feed-forward block: `layer(x)` maps [..., D] to [..., D].

    A call changes no state, and `forward` returns the router's losses as values, so none is lost
    under `scan` or `remat`.
    """

    def __init__(self, config: MoEConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.router = Router(config, rngs=rngs)
        self.experts = Experts(config, rngs=rngs)
        d_model, width = config.d_model, config.shared_width
        self.shared = SwiGLU(d_model, width, config.backend, rngs=rngs) if width else None
        self.shared_gate = random_param(rngs, 1, d_model) if width and config.gate_shared else None

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        """The output of `forward` alone."""
        return self.forward(x, **options)[0]

    @jax.jit
    def forward(
        self,
        x: jax.Array,
        *,
        mask: jax.Array | None = None,
        key: jax.Array | None = None,
        step: ArrayLike = 0,
        noise: ArrayLike | None = None,
        controls: Controls | None = None,
    ) -> tuple[jax.Array, Routing]:
        """The output and its routing record. The options are those of `moe_jax.routing.route`."""
        config = self.config
        if x.shape[-1:] != (config.d_model,) or not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(f"x must be floats [..., {config.d_model}], got {x.dtype} {x.shape}")
        tokens = PartitionSpec(*jax.typeof(x).sharding.spec[:-1])
        options = {"mask": mask, "key": key, "step": step, "noise": noise, "controls": controls}
        return with_auto_axes(MoE._forward, (tokens, routing_specs(tokens)))(self, x, options)

    def _forward(self, x: jax.Array, options: dict[str, Any]) -> tuple[jax.Array, Routing]:
        routing = route(self.router.params, x, self.config, **options)
        return self.mix(
            x, self.experts.params, routing.experts, routing.gates, options["mask"]
        ), routing

    def mix(
        self,
        x: jax.Array,
        provider: Provider,
        experts: jax.Array,
        gates: jax.Array,
        mask: jax.Array | None,
    ) -> jax.Array:
        """The output for a given routing, with the routed experts taken from `provider`."""
        config = self.config
        rows = x.reshape(-1, config.d_model)
        experts, gates = (array.reshape(len(rows), config.top_k) for array in (experts, gates))
        if isinstance(provider, InPlace) or is_int8(provider.gate):
            y = apply_provided(provider, rows, experts, gates, config.backend)
        else:
            y = apply_experts_sharded(
                for_inputs(provider, x.dtype), rows, experts, gates, config.backend
            )
        return self.add_shared(y.reshape(x.shape), x, mask)

    def add_shared(self, y: jax.Array, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """The routed experts' output y, with that of the shared ones for x."""
        if self.shared is None:
            return y
        real = x if mask is None else jnp.where(jnp.asarray(mask)[..., None], x, 0)
        shared = self.shared(real)
        if self.shared_gate is not None:
            shared *= jax.nn.sigmoid(linear(real, self.shared_gate, backend=self.config.backend)[0])
        return y + shared

    def update_bias(self, load: jax.Array) -> None:
        """Takes one step of loss-free balancing, if it is on, from a training step's load [E]."""
        if self.router.bias is not None:
            self.router.bias[...] = update_bias(self.router.bias[...], load, self.config.bias_rate)
