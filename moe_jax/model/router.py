"""The router as a module, which is what users subclass."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from moe_jax.config import MoEConfig
from moe_jax.parameters import ParamInfo, label_parameters
from moe_jax.registry import BALANCE_LOSSES, ROUTERS, register_router
from moe_jax.routing import Controls, Decision, RouterParams, Routing
from moe_jax.routing.losses import update_bias
from moe_jax.routing.router import (
    Rules,
    decide,
    init_router,
    router_logits,
    to_record,
    top_k_choice,
)
from moe_jax.routing.selection import spread

_MATRIX = ParamInfo("router", (None, None))
_NOISE = ParamInfo("router", (None,), training_only=True)
_BIAS = ParamInfo("router", (None,))


class SelectionBias(nnx.Variable):
    """The bias of loss-free balancing. It is no `nnx.Param`, so no optimizer decays or moves it."""


def _array(variable: nnx.Variable | None) -> jax.Array | None:
    return None if variable is None else variable[...]


def _scalars(values: Mapping[str, ArrayLike], method: str) -> dict[str, jax.Array]:
    for name, value in values.items():
        if jnp.shape(value):
            raise ValueError(f"{method} must return scalars, but {name!r} is {jnp.shape(value)}")
    return {name: jnp.asarray(value, jnp.float32) for name, value in values.items()}


@register_router("linear")
class Router(nnx.Module):
    """The plain linear router with top-k, and the base class of all routers.

    A subclass calls `super().__init__(config, rngs=rngs)`, and overrides any of `logits`, `choose`,
    `losses` and `metrics`. Noise, padding, controls and capacity are applied around those. Its own
    parameters are trained with the routers' learning rate, and stay in float32.

    Attributes:
        config: the layer's `MoEConfig`.
        weight: [D, E]
    """

    def __init__(self, config: MoEConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        # As an attribute it is part of the module's structure, by which programs are cached.
        self.balance_loss = BALANCE_LOSSES[config.balance_loss]
        params = init_router(dataclasses.replace(config, router="linear"), rngs.params())
        self.weight = nnx.Param(params.weight, info=_MATRIX)
        self.log_noise = nnx.Param(params.log_noise, info=_NOISE) if config.learn_noise else None
        self.bias = SelectionBias(params.bias, info=_BIAS) if config.bias_rate else None

    @property
    def params(self) -> RouterParams:
        """Its arrays, as the pure function `moe_jax.routing.route` takes them."""
        return RouterParams(self.weight[...], None, _array(self.log_noise), _array(self.bias))

    def logits(self, x: jax.Array) -> jax.Array:
        """Maps float32 tokens [..., S, D] to a logit for each expert, [..., S, E]."""
        return router_logits(self.params, x)

    def choose(self, logits: jax.Array, mask: jax.Array, training: bool) -> jax.Array:
        """Returns each expert's gate [..., S, E], with 0 for the experts that a token does not get.

        Tokens may get different numbers of experts, up to `config.top_k`. Past that, a token keeps
        its largest gates, and the others count as dropped. This default is top-k, with the config's
        scores, groups and selection bias.

        Args:
            logits: [..., S, E], with the noise in training. A barred expert's is -10⁹.
            mask: [..., S], False for padding. Whatever is returned for padding is ignored.
            training: if this is False, each token's gates must depend on that token alone.
        """
        experts, gates = top_k_choice(self.config, logits, _array(self.bias), Controls())
        return spread(gates, experts, self.config.num_experts)

    def losses(self, decision: Decision) -> Mapping[str, ArrayLike]:
        """Scalars by name, which are averaged over layers, added to the objective and logged."""
        return {}

    def metrics(self, decision: Decision) -> Mapping[str, ArrayLike]:
        """Scalars by name, which are averaged over layers and logged."""
        return {}

    def update_bias(self, load: jax.Array) -> None:
        """Is called after each training step with that step's load [E], to change any state."""
        if self.bias is not None:
            self.bias[...] = update_bias(self.bias[...], load, self.config.bias_rate)

    def __call__(
        self,
        x: jax.Array,
        *,
        mask: jax.Array | None = None,
        key: jax.Array | None = None,
        step: ArrayLike = 0,
        noise: ArrayLike | None = None,
        controls: Controls | None = None,
    ) -> Routing:
        """Routes tokens [..., D]. The options are those of `moe_jax.routing.route`."""
        # The default choice has a faster form, which makes no gate for the other experts.
        choose = None if type(self).choose is Router.choose else self.choose
        rules = Rules(self.logits, _array(self.log_noise), _array(self.bias), choose)
        with jax.default_matmul_precision("highest"):  # Coarser logits would choose other experts.
            decision = decide(
                rules, x, self.config, mask=mask, key=key, step=step, noise=noise, controls=controls
            )
        routing = to_record(decision, self.config, self.balance_loss, training=key is not None)
        return routing._replace(
            losses=_scalars(self.losses(decision), "losses"),
            metrics=_scalars(self.metrics(decision), "metrics"),
        )


@register_router("mlp")
class MLPRouter(Router):
    """A hidden layer of `config.router_hidden` SiLU units comes before the logits."""

    def __init__(self, config: MoEConfig, *, rngs: nnx.Rngs) -> None:
        params = init_router(dataclasses.replace(config, router="mlp"), rngs.params())
        super().__init__(config, rngs=nnx.Rngs(0))  # Its weight is replaced.
        self.hidden = nnx.Param(params.hidden, info=_MATRIX)
        self.weight = nnx.Param(params.weight, info=_MATRIX)

    @property
    def params(self) -> RouterParams:
        return super().params._replace(hidden=self.hidden[...])


def make_router(config: MoEConfig, rngs: nnx.Rngs) -> Router:
    """The router that the config names."""
    arguments = ROUTERS.arguments(config.router, config.router_args)
    BALANCE_LOSSES.arguments(config.balance_loss, config.balance_args)
    router = ROUTERS[config.router](config, rngs=rngs, **arguments)
    label_parameters(router, "router")
    return router
