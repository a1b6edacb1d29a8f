"""Work on rows of tokens in pure JAX, which the backends on a device and the exchange share."""

import jax
import jax.numpy as jnp


def take_rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    """array[indices], with zeros for indices past the end."""
    return array.at[indices].get(mode="fill", fill_value=0)


def as_bits(array: jax.Array) -> jax.Array:
    """16-bit floats as integers. To move them as floats, XLA's CPU widens the whole array."""
    return array.view(jnp.uint16) if array.itemsize == 2 else array


def count_by_expert(experts: jax.Array, num_experts: int) -> jax.Array:
    # Not a scatter, whose additions to a few counters would queue up on a GPU.
    is_own = jnp.arange(num_experts)[:, None] == experts.ravel()[None]
    return jnp.sum(is_own, axis=1, dtype=jnp.int32)


def sort_by_expert(experts: jax.Array, num_experts: int, rows: int) -> tuple[jax.Array, jax.Array]:
    """Returns the slot (token · K + choice) of each of the first `rows` rows, and counts [E].

    Skipped slots come last and are not counted.
    """
    keys = experts.ravel()
    keys = jnp.where((keys >= 0) & (keys < num_experts), keys, num_experts)
    order = jnp.argsort(keys, stable=True)[:rows].astype(jnp.int32)
    return order, count_by_expert(experts, num_experts)
