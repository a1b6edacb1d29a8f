"""Finds out whether a user's router looks at other tokens than the one that it routes.

One that sees later tokens leaks the answer, so its loss is not a language model's. One that sees
any other token cannot run in the engine, whose batches mix parts of many sequences.
"""

import functools
from typing import Literal

import jax
import numpy as np

from moe_jax.errors import require
from moe_jax.model.moe import MoE
from moe_jax.model.router import MLPRouter, Router, ScaledRouter
from moe_jax.model.transformer import Transformer
from moe_jax.parameters import ParamInfo, map_parameters
from moe_jax.routing.selection import spread
from moe_jax.trees import PyTree, shapes_of

Reach = Literal["own token", "earlier tokens", "later tokens"]

_LENGTH = 64


@functools.partial(jax.jit, static_argnums=2)
def _gates(layer: MoE, x: jax.Array, training: bool) -> jax.Array:
    routing = layer.route(x, key=jax.random.key(0) if training else None)
    return spread(routing.gates, routing.experts, layer.config.num_experts)


@functools.cache
def _probe(structure: PyTree, shapes: tuple[jax.ShapeDtypeStruct, ...], training: bool) -> Reach:
    rng = np.random.default_rng(0)

    def filled(leaf: jax.Array, info: ParamInfo) -> np.ndarray:
        if info.role in ("expert", "dense"):  # They are large, and routing does not read them.
            return jax.tree.map(
                lambda own: np.broadcast_to(np.zeros((), own.dtype), own.shape), leaf
            )
        # Random, since a path whose weights start at zero would go unseen.
        return rng.uniform(0, 0.2, leaf.shape).astype(leaf.dtype)

    layer = map_parameters(filled, structure.unflatten(shapes))
    x, other = rng.standard_normal((2, 2, _LENGTH, layer.config.d_model), np.float32)
    half = _LENGTH // 2

    def reacts(watched: slice) -> bool:
        """Whether the first row's `watched` tokens are routed otherwise if all others change."""
        changed = other.copy()
        changed[0, watched] = x[0, watched]
        before, after = (np.asarray(_gates(layer, y, training))[0, watched] for y in (x, changed))
        return not np.allclose(before, after, atol=1e-5, equal_nan=True)

    with jax.set_mesh(None):
        if reacts(slice(half)):
            return "later tokens"
        return "earlier tokens" if reacts(slice(half, None)) else "own token"


def _own_routers(model: Transformer) -> list[tuple[str, MoE]]:
    """The layers that route by a user's code, each with the name of that code's class."""
    found = []
    for layer in model.moe_layers.values():
        if type(layer).route is not MoE.route:
            found.append((type(layer).__name__, layer))
        elif type(layer.router) not in (Router, MLPRouter, ScaledRouter):
            found.append((type(layer.router).__name__, layer))
    return found


def _reach(layer: MoE, training: bool) -> Reach:
    shapes, structure = jax.tree.flatten(shapes_of(layer))
    return _probe(structure, tuple(shapes), training)


def trains_causally(model: Transformer) -> bool:
    """Refuses a router that sees later tokens even in evaluation: its losses would mislead."""
    routers = _own_routers(model)
    for name, layer in routers:
        require(
            _reach(layer, training=False) != "later tokens",
            f"the router {name} looks at later tokens or other rows, so no loss would be causal. "
            "Have it route each token on its own when `training` is False",
        )
    return all(_reach(layer, training=True) != "later tokens" for _, layer in routers)


def require_tokenwise_routers(model: Transformer) -> None:
    for name, layer in _own_routers(model):
        reach = _reach(layer, training=False)
        require(
            reach == "own token",
            f"the router {name} looks at {reach}, and inference needs one that "
            "routes each token on its own when `training` is False",
        )
