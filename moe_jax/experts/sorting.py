"""Puts assignments in expert order, for the backends that run on a device."""

import jax
import jax.numpy as jnp


def sort_by_expert(experts: jax.Array, num_experts: int, rows: int) -> tuple[jax.Array, jax.Array]:
    """Returns the slot (token · K + choice) of each of the first `rows` rows, and counts [E].

    Skipped slots come last and are not counted.
    """
    keys = experts.ravel()
    keys = jnp.where((keys >= 0) & (keys < num_experts), keys, num_experts)
    counts = jnp.zeros(num_experts, jnp.int32).at[keys].add(1, mode="drop")
    return jnp.argsort(keys, stable=True)[:rows].astype(jnp.int32), counts
