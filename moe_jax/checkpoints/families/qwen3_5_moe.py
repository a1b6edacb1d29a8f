"""Qwen3.5's MoE models: gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Mapping

import numpy as np

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Family, Key, Tensor, Tensors
from moe_jax.checkpoints.gguf.architecture import Architecture, Shapes, in_blocks
from moe_jax.checkpoints.tables import Conversion
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.registry import register_family
from moe_jax.schema import Fields

HYBRID_SETTINGS = {
    "model.qk_norm": "head",
    "model.attention_gate": True,
    "moe.num_shared_experts": 1,
    "moe.gate_shared": True,
}

_LESS_ONE = Conversion(lambda stored: stored + 1, lambda scale: scale - 1)
_NORMS_LESS_ONE = (
    *("norm.scale", "mixer_norm.scale", "ffn_norm.scale"),
    *("mixer.query_norm.scale", "mixer.key_norm.scale"),
)
_WITH_MIDDLE_AXIS = Conversion(lambda stored: stored[:, 0], lambda taps: taps[:, None])
_AS_NEGATIVE_RATES = Conversion(lambda stored: np.log(-stored), lambda logs: -np.exp(logs))


class QwenHybridInLlamaCpp(Architecture):
    """What Qwen3.5 and Qwen3-Next have in common there."""

    keys: Mapping[str, str] = {
        "model.rope_dim": "rope.dimension_count",
        "model.delta.conv_width": "ssm.conv_kernel",
        "model.delta.key_dim": "ssm.state_size",
        "model.delta.key_heads": "ssm.group_count",
        "model.delta.value_heads": "ssm.time_step_rank",
    }
    only: Mapping[str, object] = {"moe.normalize_gates": True, "model.qkv_bias": False}
    rope_kinds = ("none", "linear", "yarn")
    tensors = in_blocks(
        {
            "ffn_norm.scale": "post_attention_norm.weight",
            "mixer.inputs": "attn_qkv.weight",
            "mixer.gates": "attn_gate.weight",
            "mixer.strengths": "ssm_beta.weight",
            "mixer.steps": "ssm_alpha.weight",
            "mixer.convolution": "ssm_conv1d.weight",
            "mixer.log_rates": Tensor("ssm_a", conversion=_AS_NEGATIVE_RATES),
            "mixer.step_bias": "ssm_dt.bias",
            "mixer.norm.scale": "ssm_norm.weight",
            "mixer.readout": "ssm_out.weight",
        }
    )

    def lacks(self, settings: Fields) -> list[str]:
        size = settings.get("model.delta.value_dim")
        is_square = size and size == settings["model.delta.key_dim"]
        return super().lacks(settings) + ([] if is_square else [f"model.delta.value_dim={size}"])

    def read_settings(self, own: Fields, shapes: Shapes) -> Fields:
        count = own["block_count"]
        pattern = own.get("attention.recurrent_layers") or own.get("full_attention_interval", 4)
        full = self.last_of_pattern(pattern, count)
        return {
            "model.delta.layers": [layer for layer in range(count) if layer not in full],
            "model.delta.value_dim": own["ssm.state_size"],
        }

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        delta = model.delta
        return {
            "ssm.inner_size": delta.value_heads * delta.value_dim,
            "attention.recurrent_layers": [i in delta.layers for i in range(model.num_layers)],
        }


class _Qwen35InLlamaCpp(QwenHybridInLlamaCpp):
    name = "qwen35moe"
    tiles_heads = True

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        # RoPE's pairs take turns among an image's three axes, which are all alike for text.
        pairs = model.rotated_size // 2
        sections = [len(range(axis, pairs, 3)) for axis in range(3)]
        return super().write_settings(model, moe) | {"rope.dimension_sections": [*sections, 0]}


@register_family("qwen3_5_moe")
class Qwen35MoE(Family):
    architecture = "Qwen3_5MoeForCausalLM"
    text_type: str | None = "qwen3_5_moe_text"
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=248320, width=2048, layers=40, heads=16, kv_heads=2, context=32768, eps=1e-6
        ),
        **family.ATTENTION_BIAS_KEYS,
        "model.head_dim": Key("head_dim", 256),
        "model.delta.conv_width": Key("linear_conv_kernel_dim", 4),
        "model.delta.key_dim": Key("linear_key_head_dim", 128),
        "model.delta.value_dim": Key("linear_value_head_dim", 128),
        "model.delta.key_heads": Key("linear_num_key_heads", 16),
        "model.delta.value_heads": Key("linear_num_value_heads", 32),
        "moe.d_expert": Key("moe_intermediate_size", 512),
        "moe.d_shared": Key("shared_expert_intermediate_size", 512),
        "moe.num_experts": Key("num_experts", 256),
        "moe.top_k": Key("num_experts_per_tok", 8),
    }
    fixed: Mapping[str, object] = {**HYBRID_SETTINGS, "moe.normalize_gates": True}
    only: Mapping[str, tuple[object, ...]] = {
        **Family.only,
        "attn_output_gate": (True,),
        "use_sliding_window": (False,),
    }
    rope_share = 0.25
    skipped = r"(model\.)?(mtp|visual)\."
    gguf: Architecture | None = _Qwen35InLlamaCpp()

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        every = theirs.get("full_attention_interval", 4)
        full = family.full_layers(theirs, ours, every, others="linear_attention")
        return {"model.delta.layers": [i for i in range(ours["model.num_layers"]) if i not in full]}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        are_linear = (layer in model.delta.layers for layer in range(model.num_layers))
        return {
            "layer_types": ["linear_attention" if own else "full_attention" for own in are_linear]
        }

    def projections(self, model: ModelConfig) -> Mapping[str, str | Tensor]:
        """The tensors that DeltaNet multiplies its input by."""
        names = {"inputs": "qkv", "gates": "z", "strengths": "b", "steps": "a"}
        return {f"mixer.{ours}": f"linear_attn.in_proj_{own}.weight" for ours, own in names.items()}

    def tensor_table(self, model: ModelConfig, moe: MoEConfig) -> Tensors:
        own: dict[str, str | Tensor] = {
            **self.projections(model),
            "mixer.convolution": Tensor("linear_attn.conv1d.weight", conversion=_WITH_MIDDLE_AXIS),
            "mixer.log_rates": Tensor("linear_attn.A_log", is_exact=True),
            "mixer.step_bias": "linear_attn.dt_bias",
            "mixer.norm.scale": "linear_attn.norm.weight",
            "mixer.readout": "linear_attn.out_proj.weight",
            "ffn.shared_gate": "mlp.shared_expert_gate.weight",
        }
        decoder = dict(family.DECODER_TENSORS)
        for name in _NORMS_LESS_ONE:
            decoder[name] = (decoder[name][0]._replace(conversion=_LESS_ONE),)
        shared = family.shared_expert("mlp.shared_expert")
        return family.any_of(decoder, family.MLP_EXPERT_TENSORS, shared, family.in_layers(own))
