"""Routing as pure functions. E experts, K chosen per token; leading axes are free."""

from moe_jax.routing.losses import (
    auxiliary_loss,
    std_mean_loss,
    switch_loss,
    update_bias,
    z_loss,
)
from moe_jax.routing.measures import (
    collapse_threshold,
    collapsed,
    dead_experts,
    entropy,
    imbalance,
    load_share,
    load_std,
)
from moe_jax.routing.record import Controls, Decision, Routing
from moe_jax.routing.router import RouterParams, init_router, noise_scale, route, router_logits
from moe_jax.routing.selection import KEEP_ROUTING, apply_capacity

__all__ = [
    "KEEP_ROUTING",
    "Controls",
    "Decision",
    "RouterParams",
    "Routing",
    "apply_capacity",
    "auxiliary_loss",
    "collapse_threshold",
    "collapsed",
    "dead_experts",
    "entropy",
    "imbalance",
    "init_router",
    "load_share",
    "load_std",
    "noise_scale",
    "route",
    "router_logits",
    "std_mean_loss",
    "switch_loss",
    "update_bias",
    "z_loss",
]
