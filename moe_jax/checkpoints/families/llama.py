"""Llama, a dense family to upcycle from."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Family, Key
from moe_jax.checkpoints.gguf.architecture import LlamaInLlamaCpp
from moe_jax.registry import register_family


@register_family("llama")
class Llama(Family):
    architecture = "LlamaForCausalLM"
    gguf = LlamaInLlamaCpp()
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=32000, width=4096, layers=32, heads=32, kv_heads=None, context=2048, eps=1e-6
        ),
        **family.HEAD_DIM_KEY,
        **family.ATTENTION_BIAS_KEYS,
        "model.d_dense": Key("intermediate_size", 11008),
    }
