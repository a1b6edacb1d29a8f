"""Names for a pytree's leaves. Optimizer groups, shardings and checkpoints all go by them."""

import jax


def path_names(path: tuple) -> list[str]:
    """Such as ["blocks", "0", "ffn", "router", "weight"], for a module or a dict of it."""
    # An NNX variable holds its array as `value`, so no parameter may have that name itself.
    return jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value").split("/")
