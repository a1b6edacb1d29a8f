"""DeepSeek-V2 (arXiv:2405.04434), which brought latent attention."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.deepseek_latent import (
    DeepSeekInLlamaCpp,
    LatentFamily,
    latent_keys,
)
from moe_jax.checkpoints.families.deepseek_moe import moe_keys
from moe_jax.checkpoints.families.family import Key
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.registry import register_family
from moe_jax.schema import Fields


@register_family("deepseek_v2")
class DeepSeekV2(LatentFamily):
    architecture = "DeepseekV2ForCausalLM"
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=102400, width=4096, layers=32, heads=32, kv_heads=None, context=2048, eps=1e-6
        ),
        **latent_keys(query_rank=1536, value_dim=128),
        **moe_keys(dense=11008, width=1407, experts=64, top_k=None, shared=2, scale=1.0),
    }
    fixed: Mapping[str, object] = {
        "model.rope_interleaved": True,
        "moe.normalize_gates": False,
        "moe.group_top_k": 1,
    }
    only: Mapping[str, tuple[object, ...]] = {
        **LatentFamily.only,
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),  # transformers ignores it, where DeepSeek's own code does not.
    }
    first_dense = 0
    gguf = DeepSeekInLlamaCpp()

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        own = super().read_settings(theirs, ours)
        if theirs.get("topk_method") == "group_limited_greedy":
            own["moe.num_groups"] = theirs.get("n_group")
            own["moe.top_groups"] = theirs.get("topk_group")
        return own

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        return super().write_settings(model, moe) | {
            "topk_method": "group_limited_greedy" if moe.num_groups > 1 else "greedy",
            "n_group": moe.num_groups,
            "topk_group": moe.top_groups,
        }
