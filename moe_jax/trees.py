"""Names for a pytree's leaves, by which checkpoints store them."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

Array = jax.Array | np.ndarray  # On a device or on the host.
Leaf = Array | jax.ShapeDtypeStruct  # An array, or just its shape and dtype.
PyTree = Any  # Nested containers of arrays, for which Python has no better type.


class Composite:
    """A pytree of arrays that stand for one weight. The functions here take it as one leaf."""


def _is_composite(node: object) -> bool:
    return isinstance(node, Composite)


def map_leaves[Tree](function: Callable[..., object], tree: Tree, *others: PyTree) -> Tree:
    return jax.tree.map(function, tree, *others, is_leaf=_is_composite)


def leaf_name(path: tuple[object, ...]) -> str:
    # An NNX variable holds its array as `value`, so no parameter may have that name itself.
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def named_leaves(tree: PyTree) -> dict[str, PyTree]:
    """Leaves in order, by dotted paths such as `blocks.0.ffn.router.weight`."""
    return {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, _is_composite)}


def with_leaves[Tree](tree: Tree, leaves: Iterable[object]) -> Tree:
    """A tree of the same structure, with other leaves."""
    return jax.tree.unflatten(jax.tree.structure(tree, _is_composite), leaves)


def shapes_of[Tree](tree: Tree) -> Tree:
    """The same tree, with only the shape and dtype of each array."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def shardings_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def count_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
