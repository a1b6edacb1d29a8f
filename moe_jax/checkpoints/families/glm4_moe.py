"""GLM-4.5 and its successors (arXiv:2508.06471): DeepSeek-V3's router, with plain attention."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import deepseek_moe, family
from moe_jax.checkpoints.families.deepseek_moe import DeepSeekMoE, DeepSeekMoEInLlamaCpp
from moe_jax.checkpoints.families.family import Key
from moe_jax.checkpoints.gguf.architecture import Shapes, in_blocks
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.registry import register_family
from moe_jax.schema import Fields


class _Glm4MoEInLlamaCpp(DeepSeekMoEInLlamaCpp):
    name = "glm4moe"
    tensors = in_blocks({"ffn_norm.scale": "post_attention_norm.weight"})

    def read_settings(self, own: Fields, shapes: Shapes) -> Fields:
        qk_norm = "head" if "blk.0.attn_q_norm.weight" in shapes else "none"
        return super().read_settings(own, shapes) | {"model.qk_norm": qk_norm}


@register_family("glm4_moe")
class Glm4MoE(DeepSeekMoE):
    architecture = "Glm4MoeForCausalLM"
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=151552, width=4096, layers=46, heads=96, kv_heads=8, context=131072, eps=1e-5
        ),
        **family.HEAD_DIM_KEY,
        **deepseek_moe.moe_keys(dense=10944, width=1408, experts=128, top_k=8, shared=1, scale=1.0),
        **deepseek_moe.biased_router_keys(groups=1, top_groups=1),
        "model.qkv_bias": Key("attention_bias", False),
    }
    fixed = deepseek_moe.BIASED_ROUTER
    only: Mapping[str, tuple[object, ...]] = {**DeepSeekMoE.only, **deepseek_moe.BIASED_ROUTER_ONLY}
    first_dense = 1
    rope_share = 0.5
    gguf = _Glm4MoEInLlamaCpp()

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        qk_norm = "head" if theirs.get("use_qk_norm") else "none"
        return super().read_settings(theirs, ours) | {"model.qk_norm": qk_norm}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        return super().write_settings(model, moe) | {"use_qk_norm": model.qk_norm != "none"}
