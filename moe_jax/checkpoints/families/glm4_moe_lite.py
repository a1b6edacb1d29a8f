"""GLM-4.7-Flash, which computes as DeepSeek-V3 does."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import deepseek_moe, family
from moe_jax.checkpoints.families.deepseek_latent import latent_keys
from moe_jax.checkpoints.families.deepseek_v3 import DeepSeekV3
from moe_jax.checkpoints.families.family import Key
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.registry import register_family
from moe_jax.schema import Fields


@register_family("glm4_moe_lite")
class Glm4MoELite(DeepSeekV3):
    architecture = "Glm4MoeLiteForCausalLM"
    other_types = ()
    keys: Mapping[str, Key] = {
        **DeepSeekV3.keys,
        **family.size_keys(
            vocab=154880, width=2048, layers=47, heads=20, kv_heads=20, context=202752, eps=1e-5
        ),
        **latent_keys(query_rank=768, value_dim=256),
        **deepseek_moe.moe_keys(dense=10240, width=1536, experts=64, top_k=4, shared=1, scale=1.8),
        **deepseek_moe.biased_router_keys(groups=1, top_groups=1),
    }
    unrotated_size = 192

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        usual = ["dense"] + ["sparse"] * (ours["model.num_layers"] - 1)
        dense = family.layers_of_kind(theirs, "mlp_layer_types", usual, "dense", "sparse")
        return super().read_settings(theirs, ours) | {"model.dense_layers": dense}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        are_dense = (layer in model.dense_layers for layer in range(model.num_layers))
        kinds = ["dense" if own else "sparse" for own in are_dense]
        return super().write_settings(model, moe) | {"mlp_layer_types": kinds}
