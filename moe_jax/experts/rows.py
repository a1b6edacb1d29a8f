"""Work on rows of tokens in pure JAX, which the backends on a device and the exchange share."""

import jax
import jax.numpy as jnp


def take_rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    """array[indices], with zeros for indices past the end."""
    return array.at[indices].get(mode="fill", fill_value=0)


def as_bits(array: jax.Array) -> jax.Array:
    """16-bit floats as integers. To move them as floats, XLA's CPU widens the whole array."""
    return array.view(jnp.uint16) if array.itemsize == 2 else array


def sort_by_expert(experts: jax.Array, num_experts: int, rows: int) -> tuple[jax.Array, jax.Array]:
    """Returns the slot (token · K + choice) of each of the first `rows` rows, and counts [E].

    Skipped slots come last and are not counted.
    """
    keys = experts.ravel()
    keys = jnp.where((keys >= 0) & (keys < num_experts), keys, num_experts)
    # Not a scatter, whose additions to a few counters would queue up on a GPU.
    counts = jnp.sum(jnp.arange(num_experts)[:, None] == keys[None], axis=1, dtype=jnp.int32)
    return jnp.argsort(keys, stable=True)[:rows].astype(jnp.int32), counts
