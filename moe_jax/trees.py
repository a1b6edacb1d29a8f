"""Names for a pytree's leaves. Optimizer groups, shardings and checkpoints all go by them."""

from collections.abc import Iterable
from typing import Any

import jax


def path_names(path: tuple) -> list[str]:
    """Such as ["blocks", "0", "ffn", "router", "weight"], for a module or a dict of it."""
    # An NNX variable holds its array as `value`, so no parameter may have that name itself.
    return jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value").split("/")


def named_leaves(tree: Any) -> dict[str, Any]:
    """Leaves by dotted path, in order. Such names depend on no library's container classes."""
    return {".".join(path_names(path)): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def with_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """A tree of the same structure, with other leaves."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
