"""The one table that says whose weights compute for each expert that a router chooses."""

import dataclasses

import jax
import jax.numpy as jnp

from moe_jax.experts.params import ExpertParams
from moe_jax.experts.provider import Provider, apply_provided
from moe_jax.experts.replicas import choose_slots
from moe_jax.routing.record import Computed
from moe_jax.trees import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placement:
    """Maps each of a layer's E experts to the weights that compute it, for T tokens.

    Changing its values compiles nothing.

    An expert's gate is shared between up to W experts, such as itself or its stand-ins. Tokens can
    differ in that, as tenants do, so the table has R rows. The default table changes nothing.

    Attributes:
        experts: [R, E, W] who computes for each expert, and then -1.
        shares: [R, E, W] of that expert's gate.
        rows: [T] each token's row.
        candidate: a rollout's new version of an expert, as a layer of one. With it, the table's
            last column is the candidate's, and names it as expert E.
        slots: [E, replicas] where the provider has each expert, or -1, if that is a cache's pool
            or a mesh.
        guard: whether to measure each output's norm, and to leave out those that are not finite.
    """

    experts: Array | None = None
    shares: Array | None = None
    rows: Array | None = None
    candidate: ExpertParams | None = None
    slots: Array | None = None
    guard: bool = dataclasses.field(default=False, metadata={"static": True})

    def assign(self, chosen: jax.Array, gates: jax.Array) -> Computed:
        """Who computes for a routing [T, K]. Each chosen expert becomes W slots."""
        if self.experts is None or self.shares is None or self.rows is None:
            return Computed(chosen, gates)
        index = (self.rows[:, None], chosen)
        shares = jnp.where(chosen[..., None] >= 0, self.shares[index], 0)
        experts = jnp.where(shares > 0, self.experts[index], -1)
        gates = gates[..., None] * shares
        if self.candidate is None:
            return Computed(experts.reshape(len(chosen), -1), gates.reshape(len(chosen), -1))
        # All of a token's slots with the candidate become one, so it costs little while idle.
        return Computed(
            jnp.hstack([experts[..., :-1].reshape(len(chosen), -1), experts[..., -1:].max(1)]),
            jnp.hstack([gates[..., :-1].reshape(len(chosen), -1), gates[..., -1:].sum(1)]),
        )

    def apply(
        self, provider: Provider, x: jax.Array, chosen: jax.Array, gates: jax.Array, backend: str
    ) -> tuple[jax.Array, Computed]:
        """The experts' summed output for tokens x [T, D], and who computed it."""
        computed = self.assign(chosen, gates)
        own = slice(None) if self.candidate is None else slice(-1)
        places = computed.experts[:, own]
        if self.slots is not None:
            places = choose_slots(self.slots, places)
        distinct = None if self.slots is None else len(self.slots)
        gates = computed.gates[:, own]
        y, norms = apply_provided(provider, x, places, gates, backend, distinct, self.guard)
        if self.candidate is not None:  # It is always guarded, since it has not proved itself.
            place = jnp.where(computed.experts[:, -1:] >= 0, 0, -1)
            gates = computed.gates[:, -1:]
            more, norm = apply_provided(self.candidate, x, place, gates, backend, guard=True)
            y += more
            norms = jnp.hstack([norms, norm])
        return y, computed._replace(norms=norms)
