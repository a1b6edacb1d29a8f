"""What goes into the router beside the tokens, and what comes out."""

from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec


class Controls(NamedTuple):
    """Limits on the router's choice. They are arrays, so changing them compiles nothing.

    Attributes:
        allowed: booleans that broadcast to [..., E]. The next best expert replaces a barred one.
        top_k: integers that broadcast to [...]. Each token keeps only that many of its K slots.
        forced: integers that broadcast to [...]. That expert takes the first slot. -1 forces none.
        tenant: an embedding that broadcasts to [..., D], and is added to the router's input alone.
    """

    allowed: jax.Array | None = None
    top_k: jax.Array | None = None
    forced: jax.Array | None = None
    tenant: jax.Array | None = None


class Routing(NamedTuple):
    """One layer's routing. A model stacks its MoE layers' records on a new first axis.

    Attributes:
        experts: [..., K] best first. -1 marks a slot that is padding, dropped or switched off.
        gates: [..., K] float32, 0 where the expert is -1.
        load: [E] how many assignments the router gave each expert, dropped ones included.
        dropped: how many of them were over capacity.
        balance_loss: the configured balance loss, before its weight.
        z_loss: the router z-loss, before its weight.
    """

    experts: jax.Array
    gates: jax.Array
    load: jax.Array
    dropped: jax.Array
    balance_loss: jax.Array
    z_loss: jax.Array


def routing_specs(tokens: PartitionSpec) -> Any:
    """How a record lies on a mesh, if its leading axes lie as `tokens` says."""
    specs: list[Any] = [tokens] * 2 + [PartitionSpec()] * 4
    return Routing(*specs)
