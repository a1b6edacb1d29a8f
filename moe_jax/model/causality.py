"""Finds out whether a user's router looks at other tokens than the one that it routes.

One that sees later tokens leaks the answer, so its loss is not a language model's. One that sees
any other token cannot run in the engine, whose batches mix parts of many sequences.
"""

import functools
from typing import Literal

import jax
import numpy as np

from moe_jax.errors import require
from moe_jax.model.router import MLPRouter, Router
from moe_jax.model.transformer import Transformer
from moe_jax.routing.selection import spread
from moe_jax.trees import PyTree, shapes_of

Reach = Literal["own token", "earlier tokens", "later tokens"]

_LENGTH = 64


@functools.partial(jax.jit, static_argnums=2)
def _gates(router: Router, x: jax.Array, training: bool) -> jax.Array:
    routing = router(x, key=jax.random.key(0) if training else None)
    return spread(routing.gates, routing.experts, router.config.num_experts)


@functools.cache
def _probe(structure: PyTree, shapes: tuple[jax.ShapeDtypeStruct, ...], training: bool) -> Reach:
    # Random weights, since a path whose weights start at zero would go unseen.
    rng = np.random.default_rng(0)
    leaves = [rng.uniform(0, 0.2, leaf.shape).astype(leaf.dtype) for leaf in shapes]
    router = structure.unflatten(leaves)
    x, other = rng.standard_normal((2, 2, _LENGTH, router.config.d_model), np.float32)
    half = _LENGTH // 2

    def reacts(watched: slice) -> bool:
        """Whether the first row's `watched` tokens are routed otherwise if all others change."""
        changed = other.copy()
        changed[0, watched] = x[0, watched]
        before, after = (np.asarray(_gates(router, y, training))[0, watched] for y in (x, changed))
        return not np.allclose(before, after, atol=1e-5, equal_nan=True)

    with jax.set_mesh(None):
        if reacts(slice(half)):
            return "later tokens"
        return "earlier tokens" if reacts(slice(half, None)) else "own token"


def _own_routers(model: Transformer) -> list[Router]:
    routers = (layer.router for layer in model.moe_layers.values())
    return [router for router in routers if type(router) not in (Router, MLPRouter)]


def _reach(router: Router, training: bool) -> Reach:
    shapes, structure = jax.tree.flatten(shapes_of(router))
    return _probe(structure, tuple(shapes), training)


def trains_causally(model: Transformer) -> bool:
    """Refuses a router that sees later tokens even in evaluation: its losses would mislead."""
    for router in _own_routers(model):
        require(
            _reach(router, training=False) != "later tokens",
            f"the router {type(router).__name__} looks at later tokens or other rows, so no loss "
            "would be causal. Have it route each token on its own when `training` is False",
        )
    return all(_reach(router, training=True) != "later tokens" for router in _own_routers(model))


def require_tokenwise_routers(model: Transformer) -> None:
    for router in _own_routers(model):
        reach = _reach(router, training=False)
        require(
            reach == "own token",
            f"the router {type(router).__name__} looks at {reach}, and inference needs one that "
            "routes each token on its own when `training` is False",
        )
