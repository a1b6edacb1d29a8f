"""The router as a module, which is what users subclass."""

import contextvars
import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from moe_jax.config import MoEConfig
from moe_jax.errors import require
from moe_jax.model.layers import scaled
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
from moe_jax.trees import PyTree

_MATRIX = ParamInfo("router", (None, None))
_NOISE = ParamInfo("router", (None,), training_only=True)
_VECTOR = ParamInfo("router", (None,))

# The controls and the Gumbel key of the call in progress. `Router.choose` needs them when a
# subclass calls it, and this way a subclass cannot forget to pass them on.
_CALL = contextvars.ContextVar[tuple[Controls, jax.Array | None]]("call")


class SelectionBias(nnx.Variable):
    """The bias of loss-free balancing. It is no `nnx.Param`, so no optimizer decays or moves it."""


def _array(variable: nnx.Variable | None) -> jax.Array | None:
    return None if variable is None else variable[...]


def _scalars(values: Mapping[str, ArrayLike], method: str) -> dict[str, jax.Array]:
    if not isinstance(values, Mapping):
        raise ValueError(f'{method} must return a dict of scalars, as in {{"name": value}}')
    for name, value in values.items():
        if jnp.shape(value):
            raise ValueError(f"{method} must return scalars, but {name!r} is {jnp.shape(value)}")
    return {name: jnp.asarray(value, jnp.float32) for name, value in values.items()}


@register_router("linear")
class Router(nnx.Module):
    """The plain linear router with top-k, and the base class of all routers.

    A subclass calls `super().__init__(config, rngs=rngs)`, and overrides any of `logits`, `choose`,
    `losses`, `metrics` and `update_bias`. Noise, padding, controls and capacity are applied around
    those. Its own parameters are trained with the routers' learning rate, and stay in float32.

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
        self.bias = SelectionBias(params.bias, info=_VECTOR) if config.has_selection_bias else None
        self.logit_bias = nnx.Param(params.logit_bias, info=_VECTOR) if config.router_bias else None

    def __setattr__(self, name: str, value: object) -> None:
        own = f"{type(self).__name__}.{name}"
        require(
            not isinstance(value, jax.Array | np.ndarray),
            f"{own} is an array, so wrap it in nnx.Param to train it, or else in nnx.Variable",
        )
        is_selection_bias = value is None or isinstance(value, SelectionBias)
        require(name != "bias" or is_selection_bias, f"{own} is the selection bias; rename yours")
        label_parameters(value, "router")
        super().__setattr__(name, value)

    @property
    def params(self) -> RouterParams:
        """Its arrays, as the pure function `moe_jax.routing.route` takes them."""
        vectors = map(_array, (self.log_noise, self.bias, self.logit_bias))
        return RouterParams(self.weight[...], None, *vectors)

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
            training: if this is False, a token's gates must not depend on later tokens. For
                generating and `evaluate`, they must depend on that token alone.
        """
        call = _CALL.get((Controls(), None))
        experts, gates = top_k_choice(self.config, logits, _array(self.bias), *call)
        return spread(gates, experts, self.config.num_experts)

    def _choose_in_call(
        self,
        logits: jax.Array,
        mask: jax.Array,
        controls: Controls,
        gumbel_key: jax.Array | None,
    ) -> jax.Array:
        token = _CALL.set((controls, gumbel_key))
        try:
            return self.choose(logits, mask, gumbel_key is not None)
        finally:
            _CALL.reset(token)

    def losses(self, decision: Decision) -> Mapping[str, ArrayLike]:
        """Scalars in a dict. Each is averaged over layers, added to the objective and logged."""
        return {}

    def metrics(self, decision: Decision) -> Mapping[str, ArrayLike]:
        """Scalars in a dict. Each is averaged over layers and logged."""
        return {}

    def update_bias(self, load: jax.Array) -> None:
        """Is called after each training step, with the number of tokens [E] that each expert got.

        Only this and `move_bias_towards` may change the router's state, its `nnx.Variable`s.
        They are saved with the model. By default it moves the selection bias, if there is one.
        """
        if self.bias is not None and self.config.bias_update == "sign":
            self.bias[...] = update_bias(self.bias[...], load, self.config.bias_rate)

    def move_bias_towards(self, even_bias: jax.Array) -> None:
        """Is called after that under quantile balancing, with the bias [E] that evens the load."""
        assert self.bias is not None
        self.bias[...] += self.config.bias_rate * (even_bias - self.bias[...])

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
        choose = None if type(self).choose is Router.choose else self._choose_in_call
        state = jax.tree.leaves(self)
        rules = Rules(self.logits, _array(self.log_noise), _array(self.bias), choose)
        with jax.default_matmul_precision("highest"):  # Coarser logits would choose other experts.
            decision = decide(
                rules, x, self.config, mask=mask, key=key, step=step, noise=noise, controls=controls
            )
        routing = to_record(decision, self.config, self.balance_loss, training=key is not None)
        losses = _scalars(self.losses(decision), "losses")
        metrics = _scalars(self.metrics(decision), "metrics")
        require(
            list(map(id, state)) == list(map(id, jax.tree.leaves(self))),
            f"{type(self).__name__} changed its state while routing, as dropout and batch "
            "normalisation do. That change would be lost, so make it in update_bias",
        )
        return routing._replace(losses=losses, metrics=metrics)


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


@register_router("scaled")
class ScaledRouter(Router):
    """Learns a scale for each of its inputs, and one for each expert's gate, as in Gemma 4."""

    def __init__(self, config: MoEConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        width = config.d_model
        self.input_scale = nnx.Param(jnp.full(width, width**0.5, jnp.float32), info=_VECTOR)
        self.gate_scale = nnx.Param(jnp.ones(config.num_experts, jnp.float32), info=_VECTOR)

    def logits(self, x: jax.Array) -> jax.Array:
        return super().logits(scaled(x, self.input_scale) * self.config.d_model**-0.5)

    def __call__(self, x: jax.Array, **options: PyTree) -> Routing:
        routing = super().__call__(x, **options)
        return routing._replace(gates=routing.gates * self.gate_scale[...][routing.experts])


def make_router(config: MoEConfig, rngs: nnx.Rngs) -> Router:
    """The router that the config names."""
    arguments = ROUTERS.arguments(config.router, config.router_args)
    BALANCE_LOSSES.arguments(config.balance_loss, config.balance_args)
    router = ROUTERS[config.router](config, rngs=rngs, **arguments)
    kind = type(router)
    require(hasattr(router, "log_noise"), f"{kind.__name__} must call super().__init__ first")
    for singular, hook in (("loss", "losses"), ("metric", "metrics")):
        is_overridden = getattr(kind, hook) is not getattr(Router, hook)
        require(
            is_overridden or not hasattr(kind, singular),
            f"{kind.__name__}.{singular} is never called; name it {hook}",
        )
    label_parameters(router, "router")  # Also those that were put into a list later.
    return router
