"""IBM's Granite MoE, which scales its embeddings, attention, residuals and logits."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Family, Key
from moe_jax.checkpoints.gguf.architecture import Architecture
from moe_jax.registry import register_family


class _GraniteMoEInLlamaCpp(Architecture):
    name = "granitemoe"
    keys: Mapping[str, str] = {
        "model.attention_scale": "attention.scale",
        "model.embedding_scale": "embedding_scale",
        "model.residual_scale": "residual_scale",
        "model.logit_divisor": "logit_scale",
    }
    interleaves_rope = True


@register_family("granitemoe")
class GraniteMoE(Family):
    architecture = "GraniteMoeForCausalLM"
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=32000, width=4096, layers=32, heads=32, kv_heads=None, context=2048, eps=1e-6
        ),
        **family.HEAD_DIM_KEY,
        **family.ATTENTION_BIAS_KEYS,
        "model.attention_scale": Key("attention_multiplier", 1.0),
        "model.embedding_scale": Key("embedding_multiplier", 1.0),
        "model.residual_scale": Key("residual_multiplier", 1.0),
        "model.logit_divisor": Key("logits_scaling", 1.0),
        "moe.d_expert": Key("intermediate_size", 11008),
        "moe.num_experts": Key("num_local_experts", 8),
        "moe.top_k": Key("num_experts_per_tok", 2),
    }
    fixed: Mapping[str, object] = {"moe.normalize_gates": True}
    gguf = _GraniteMoEInLlamaCpp()
    tensors = family.any_of(
        family.DECODER_TENSORS,
        family.router_tensor("block_sparse_moe.router.layer.weight"),
        family.router_tensor("block_sparse_moe.router.weight"),
        family.fused_experts(
            "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"
        ),
        family.fused_experts(
            "block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"
        ),
    )
