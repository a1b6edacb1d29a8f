"""DeepSeek-V3 (arXiv:2412.19437) and Kimi K2: latent attention, and a selection bias."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import deepseek_moe, family
from moe_jax.checkpoints.families.deepseek_latent import (
    DeepSeekInLlamaCpp,
    LatentFamily,
    latent_keys,
)
from moe_jax.checkpoints.families.family import Key
from moe_jax.registry import register_family


@register_family("deepseek_v3")
class DeepSeekV3(LatentFamily):
    architecture = "DeepseekV3ForCausalLM"
    other_types: tuple[str, ...] = ("kimi_k2",)
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=129280, width=7168, layers=61, heads=128, kv_heads=128, context=4096, eps=1e-6
        ),
        **latent_keys(query_rank=1536, value_dim=128),
        **deepseek_moe.moe_keys(dense=18432, width=2048, experts=256, top_k=8, shared=1, scale=2.5),
        **deepseek_moe.biased_router_keys(groups=8, top_groups=4),
        "model.rope_interleaved": Key("rope_interleave", True),
    }
    fixed = deepseek_moe.BIASED_ROUTER
    only: Mapping[str, tuple[object, ...]] = {
        **LatentFamily.only,
        **deepseek_moe.BIASED_ROUTER_ONLY,
    }
    first_dense = 3
    gguf = DeepSeekInLlamaCpp()
