"""Training: the optimizer, one step, validation, logs and the loop that joins them.

The loop loads on first use, so that `allocator` can act before any library has started a thread.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moe_jax.training.loop import train
    from moe_jax.training.stepping import Result

__all__ = ["Result", "train"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("moe_jax.training.loop"), name)
