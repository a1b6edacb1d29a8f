"""The families of Hugging Face checkpoints, one file each."""

import importlib

from moe_jax.checkpoints.families.family import Family

__all__ = ["Family"]

# An export takes the first of these that fits, unless the model came in a later one.
for _name in (
    *("mixtral", "granitemoe", "olmoe", "qwen3_moe", "qwen2_moe", "llama", "mistral"),
    *("qwen3_5_moe", "qwen3_next", "gemma4", "gpt_oss"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "ernie4_5_moe"),
):
    importlib.import_module(f"{__name__}.{_name}")
