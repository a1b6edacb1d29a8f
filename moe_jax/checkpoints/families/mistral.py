"""Mistral, a dense family to upcycle from."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Family, Key
from moe_jax.checkpoints.gguf.architecture import LlamaInLlamaCpp
from moe_jax.registry import register_family


@register_family("mistral")
class Mistral(Family):
    architecture = "MistralForCausalLM"
    gguf = LlamaInLlamaCpp()
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=32000, width=4096, layers=32, heads=32, kv_heads=8, context=131072, eps=1e-6
        ),
        **family.HEAD_DIM_KEY,
        "model.d_dense": Key("intermediate_size", 14336),
        "model.sliding_window": Key("sliding_window", 4096),
    }
