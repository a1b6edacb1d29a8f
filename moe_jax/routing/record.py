"""What goes into the router beside the tokens, and what comes out."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from moe_jax.routing.selection import is_chosen, spread
from moe_jax.trees import PyTree


class Controls(NamedTuple):
    """Limits on the router's choice. They are arrays, so changing them compiles nothing.

    Attributes:
        allowed: booleans that broadcast to [..., E]. The next best expert replaces a barred one.
        top_k: integers that broadcast to [...]. Each token keeps only that many of its K slots.
        forced: integers that broadcast to [...]. That expert takes the first slot. -1 forces none.
        tenant: an embedding that broadcasts to [..., D], and is added to the router's input alone.
        replayed: integers [..., K], the experts that each token gets in place of the router's
            choice. Their gates are computed anew. The router chooses where all K are -1.
        batch_load: [E] the load of a whole batch, of which these tokens are a part. The balance
            loss then takes that for the load.
    """

    allowed: jax.Array | None = None
    top_k: jax.Array | None = None
    forced: jax.Array | None = None
    tenant: jax.Array | None = None
    replayed: jax.Array | None = None
    batch_load: jax.Array | None = None


def masked_mean(values: jax.Array, mask: jax.Array, axis: int | tuple[int, ...]) -> jax.Array:
    return jnp.where(mask, values, 0).sum(axis) / jnp.maximum(mask.sum(axis), 1)


@dataclasses.dataclass(frozen=True)
class Decision:
    """What one router decided for tokens [..., S], before capacity. Losses and metrics read it.

    Attributes:
        logits: [..., S, E] before noise.
        probs: [..., S, E] the scores of those logits, scaled to sum to 1.
        experts: [..., S, K] best first, and -1 in a slot that is not used.
        slot_gates: [..., S, K] the gates of those slots.
        mask: [..., S] False for padding.
        overflow: how many experts were wanted beyond the K slots of their tokens.
        batch_load: [E] if given, it stands for these tokens' own `load`.
        even_bias: [E] under quantile balancing, the selection bias that would even their load.
    """

    logits: jax.Array
    probs: jax.Array
    experts: jax.Array
    slot_gates: jax.Array
    mask: jax.Array
    overflow: jax.Array
    batch_load: jax.Array | None = None
    even_bias: jax.Array | None = None

    @property
    def chosen(self) -> jax.Array:
        """[..., S, E] whether each token got each expert."""
        return is_chosen(self.experts, self.logits.shape[-1])

    @property
    def gates(self) -> jax.Array:
        """[..., S, E] each expert's gate, which is 0 where it was not chosen."""
        return spread(self.slot_gates, self.experts, self.logits.shape[-1])

    @property
    def load(self) -> jax.Array:
        """[E] how many tokens each expert got."""
        if self.batch_load is not None:
            return self.batch_load
        return self.chosen.sum(tuple(range(self.mask.ndim)), dtype=jnp.int32)

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of values [..., S] or [..., S, E] over the real tokens."""
        tokens = tuple(range(self.mask.ndim))
        mask = jnp.expand_dims(self.mask, range(self.mask.ndim, values.ndim))
        return masked_mean(values, mask, tokens)


class Computed(NamedTuple):
    """Who did the work for T tokens, which differs from the router's choice under a placement.

    Attributes:
        experts: [T, slots], with -1 in a slot that is skipped.
        gates: [T, slots]
        norms: [T, slots] of each expert's output before its gate, where it was guarded.
    """

    experts: jax.Array
    gates: jax.Array
    norms: jax.Array | None = None


class Routing(NamedTuple):
    """One layer's routing. A model stacks its MoE layers' records on a new first axis.

    Attributes:
        experts: [..., K] best first. -1 marks a slot that is padding, dropped or switched off.
        gates: [..., K] float32, 0 where the expert is -1.
        load: [E] how many assignments the router gave each expert, dropped ones included.
        dropped: how many assignments were over an expert's capacity, or a token's K slots.
        balance_loss: the configured balance loss, before its weight.
        z_loss: the router z-loss, before its weight.
        losses: by name, the router's own losses.
        metrics: by name, the router's own metrics.
        inputs: [..., D] what the router and the experts saw. Only the engine records these.
        computed: which experts' weights really computed, if stand-ins or a rollout could change it.
        even_bias: [E] in training with quantile balancing, the bias that would even this load.
    """

    experts: jax.Array
    gates: jax.Array
    load: jax.Array
    dropped: jax.Array
    balance_loss: jax.Array
    z_loss: jax.Array
    losses: dict[str, jax.Array]
    metrics: dict[str, jax.Array]
    inputs: jax.Array | None = None
    computed: Computed | None = None
    even_bias: jax.Array | None = None


def stack_layers(records: list[Routing], join: Callable[..., jax.Array] = jnp.stack) -> Routing:
    """Where only some routers have a loss or a metric, the other layers get 0 or NaN for it."""
    losses = {name for record in records for name in record.losses}
    metrics = {name for record in records for name in record.metrics}

    def with_all_names(record: Routing) -> Routing:
        def filled(names: set[str], value: float) -> dict[str, jax.Array]:
            return {name: jnp.full_like(record.z_loss, value, jnp.float32) for name in names}

        return record._replace(
            losses=filled(losses, 0) | record.losses,
            metrics=filled(metrics, jnp.nan) | record.metrics,
        )

    return jax.tree.map(lambda *layers: join(layers), *map(with_all_names, records))


def routing_specs(tokens: PartitionSpec) -> PyTree:
    """How a record lies on a mesh, if its leading axes lie as `tokens` says."""
    specs: dict[str, PyTree] = dict.fromkeys(Routing._fields, PartitionSpec())
    specs.update(experts=tokens, gates=tokens)
    return Routing(**specs)
