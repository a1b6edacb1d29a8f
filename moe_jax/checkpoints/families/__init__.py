"""The families of Hugging Face checkpoints, one file each."""

import importlib

from moe_jax.checkpoints.families.family import Family, Key, Tensor

__all__ = ["Family", "Key", "Tensor"]

# An export takes the first of these that fits.
for _name in ("mixtral", "granitemoe", "olmoe", "qwen3_moe", "qwen2_moe", "llama", "mistral"):
    importlib.import_module(f"{__name__}.{_name}")
