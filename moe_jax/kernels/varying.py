"""Inside `jax.shard_map`, a value's type says over which mesh axes it varies."""

import jax

from moe_jax.trees import PyTree


def varying_axes(x: jax.Array) -> frozenset:
    return jax.typeof(x).manual_axis_type.varying


def vary_like[Tree](tree: Tree, others: PyTree) -> Tree:
    """Marks each leaf of `tree` as varying wherever any of `others` does. A no-op elsewhere."""
    wanted = frozenset().union(*map(varying_axes, jax.tree.leaves(others)))

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(wanted - varying_axes(x)))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)
