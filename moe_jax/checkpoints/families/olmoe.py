"""OLMoE (Muennighoff et al., arXiv:2409.02060)."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Family, Key
from moe_jax.checkpoints.gguf.architecture import Architecture
from moe_jax.registry import register_family


class _OLMoEInLlamaCpp(Architecture):
    name = "olmoe"
    only: Mapping[str, object] = {"moe.normalize_gates": False, "model.qkv_bias": False}
    full_width = ("model.num_heads", "model.num_kv_heads")
    needs_head = True


@register_family("olmoe")
class OLMoE(Family):
    architecture = "OlmoeForCausalLM"
    # It has no `head_dim`, since its norms of queries and keys allow only the usual head size.
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=50304, width=2048, layers=16, heads=16, kv_heads=None, context=4096, eps=1e-5
        ),
        **family.ATTENTION_BIAS_KEYS,
        "model.clip_qkv": Key("clip_qkv"),
        "moe.d_expert": Key("intermediate_size", 2048),
        "moe.num_experts": Key("num_experts", 64),
        "moe.top_k": Key("num_experts_per_tok", 8),
        "moe.normalize_gates": Key("norm_topk_prob", False),
    }
    fixed: Mapping[str, object] = {"model.qk_norm": "all_heads"}
    gguf = _OLMoEInLlamaCpp()
    tensors = family.any_of(family.DECODER_TENSORS, family.MLP_EXPERT_TENSORS)
