"""Mixtral (Jiang et al., arXiv:2401.04088)."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Family, Key
from moe_jax.checkpoints.gguf.architecture import LlamaInLlamaCpp
from moe_jax.registry import register_family


@register_family("mixtral")
class Mixtral(Family):
    architecture = "MixtralForCausalLM"
    gguf = LlamaInLlamaCpp()
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=32000, width=4096, layers=32, heads=32, kv_heads=8, context=131072, eps=1e-5
        ),
        **family.HEAD_DIM_KEY,
        "model.sliding_window": Key("sliding_window"),
        "moe.d_expert": Key("intermediate_size", 14336),
        "moe.num_experts": Key("num_local_experts", 8),
        "moe.top_k": Key("num_experts_per_tok", 2),
    }
    fixed: Mapping[str, object] = {"moe.normalize_gates": True}
    rope_theta = 1e6
    tensors = family.any_of(
        family.DECODER_TENSORS,
        family.router_tensor("block_sparse_moe.gate.weight"),
        family.separate_experts("block_sparse_moe.experts", gate="w1", up="w3", down="w2"),
        family.fused_experts(
            "block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"
        ),
        family.separate_experts("mlp.experts", gate="w1", up="w3", down="w2"),
        family.MLP_EXPERT_TENSORS,
    )
