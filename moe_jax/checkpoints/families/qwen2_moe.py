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
    gguf = Architecture(
        "qwen2moe",
        only={"moe.normalize_gates": False},
        full_width=("model.num_heads",),
        needs_head=True,
    )
    tensors = family.any_of(
        Qwen3MoE.tensors,
        family.in_layers(
            {
                "ffn.shared.gate": "mlp.shared_expert.gate_proj.weight",
                "ffn.shared.up": "mlp.shared_expert.up_proj.weight",
                "ffn.shared.down": "mlp.shared_expert.down_proj.weight",
                "ffn.shared_gate": "mlp.shared_expert_gate.weight",
            }
        ),
    )

    def read_layers(self, theirs: Fields, num_layers: int) -> Fields:
        ours = super().read_layers(theirs, num_layers)
        slides = ours["model.sliding_window"] is not None
        kinds = theirs.get("layer_types")
        if kinds is None:
            last = theirs.get("max_window_layers", 28)
            full = [i for i in range(num_layers) if i % 2 or i >= last]
        else:
            known = ["full_attention", "sliding_attention"] if slides else ["full_attention"]
            require(
                len(kinds) == num_layers and all(kind in known for kind in kinds),
                f"layer_types must be one of {', '.join(known)} for each layer",
            )
            full = [i for i, kind in enumerate(kinds) if kind == "full_attention"]
        return ours | {"model.full_attention_layers": full if slides else []}

    def write_layers(self, model: ModelConfig) -> Fields:
        windows = map(model.window, range(model.num_layers))
        kinds = ["sliding_attention" if window else "full_attention" for window in windows]
        return super().write_layers(model) | {"layer_types": kinds}

    def stored_config(self, moe: MoEConfig) -> MoEConfig:
        """Its gated shared expert can also stand for an ungated one, or for none."""
        width = moe.shared_width or _EMPTY_SHARED_WIDTH
        return dataclasses.replace(moe, num_shared_experts=1, d_shared=width, gate_shared=True)

    def stored_array(self, parameter: str, array: np.ndarray, moe: MoEConfig) -> np.ndarray:
        if parameter.endswith("ffn.shared.down") and not moe.gate_shared:
            return array + array  # A gate of zeros lets half through.
        return array
