"""Qwen2's MoE models, which have a gated shared expert (Yang et al., arXiv:2407.10671)."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Key
from moe_jax.checkpoints.families.qwen3_moe import Qwen3MoE
from moe_jax.checkpoints.gguf.architecture import Architecture
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import require
from moe_jax.registry import register_family
from moe_jax.schema import Fields

_EMPTY_SHARED_WIDTH = 16


class _Qwen2MoEInLlamaCpp(Architecture):
    name = "qwen2moe"
    only: Mapping[str, object] = {"moe.normalize_gates": False}
    full_width = ("model.num_heads",)
    needs_head = True


@register_family("qwen2_moe")
class Qwen2MoE(Qwen3MoE):
    architecture = "Qwen2MoeForCausalLM"
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=151936, width=2048, layers=24, heads=16, kv_heads=16, context=32768, eps=1e-6
        ),
        **family.HEAD_DIM_KEY,
        "model.d_dense": Key("intermediate_size", 5632),
        "model.qkv_bias": Key("qkv_bias", True),
        "moe.d_expert": Key("moe_intermediate_size", 1408),
        "moe.num_experts": Key("num_experts", 60),
        "moe.top_k": Key("num_experts_per_tok", 4),
        "moe.normalize_gates": Key("norm_topk_prob", False),
        "moe.d_shared": Key("shared_expert_intermediate_size", 5632),
    }
    fixed: Mapping[str, object] = {"moe.num_shared_experts": 1, "moe.gate_shared": True}
    gguf = _Qwen2MoEInLlamaCpp()
    tensors = family.any_of(
        Qwen3MoE.tensors,
        family.shared_expert("mlp.shared_expert"),
        family.in_layers({"ffn.shared_gate": "mlp.shared_expert_gate.weight"}),
    )

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        own = super().read_settings(theirs, ours)
        slides = own["model.sliding_window"] is not None
        last = theirs.get("max_window_layers", 28) if slides else 0
        kinds = "full_attention", "sliding_attention"
        are_full = (layer % 2 or layer >= last for layer in range(ours["model.num_layers"]))
        usual = [kinds[0] if is_full else kinds[1] for is_full in are_full]
        full = family.layers_of_kind(theirs, "layer_types", usual, *kinds)
        require(slides or len(full) == len(usual), "layer_types needs use_sliding_window")
        return own | {"model.full_attention_layers": full if slides else []}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        return super().write_settings(model, moe) | family.sliding_layer_types(model)

    def stored_config(self, moe: MoEConfig) -> MoEConfig:
        """Its gated shared expert can also stand for an ungated one, or for none."""
        width = moe.shared_width or _EMPTY_SHARED_WIDTH
        return dataclasses.replace(moe, num_shared_experts=1, d_shared=width, gate_shared=True)

    def stored_array(self, parameter: str, array: np.ndarray, moe: MoEConfig) -> np.ndarray:
        if parameter.endswith("ffn.shared.down") and not moe.gate_shared:
            return array + array  # A gate of zeros lets half through.
        return array
