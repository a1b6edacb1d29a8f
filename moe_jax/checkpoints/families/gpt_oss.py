"""gpt-oss (OpenAI, arXiv:2508.10925): attention sinks, windows, and biases everywhere."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Family, Key, Tensor, Tensors
from moe_jax.checkpoints.gguf.architecture import Architecture, Shapes, in_blocks
from moe_jax.checkpoints.tables import interleaved
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.registry import register_family
from moe_jax.schema import Fields


class _GptOssInLlamaCpp(Architecture):
    name = "gpt-oss"
    keys: Mapping[str, str] = {"model.sliding_window": "attention.sliding_window"}
    only: Mapping[str, object] = {
        "moe.expert_args.slope": 1.702,
        "moe.expert_args.limit": 7.0,
        "model.out_bias": True,
    }
    rope_kinds = ("none", "linear", "yarn")
    needs_head = True
    tensors = in_blocks(
        {
            "ffn_norm.scale": "post_attention_norm.weight",
            "mixer.sinks": "attn_sinks.weight",
            "ffn.router.logit_bias": "ffn_gate_inp.bias",
            **{f"ffn.experts.{own}_bias": f"ffn_{own}_exps.bias" for own in ("gate", "up", "down")},
        }
    )

    def only_yarn(self, factor: float) -> Fields:
        """llama.cpp's own files of these models have this small difference too."""
        return {key: own for key, own in super().only_yarn(factor).items() if key != "truncate"}

    def rope_table(self, own: Fields) -> Fields:
        return {"truncate": False} | super().rope_table(own)  # Older files do not say so.

    def read_settings(self, own: Fields, shapes: Shapes) -> Fields:
        pattern = own.get("attention.sliding_window_pattern", 2)
        return {"model.full_attention_layers": self.last_of_pattern(pattern, own["block_count"])}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        return {
            "attention.sliding_window": model.sliding_window or 1,
            "attention.sliding_window_pattern": family.has_window(model),
        }


@register_family("gpt_oss")
class GptOss(Family):
    architecture = "GptOssForCausalLM"
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=201088, width=2880, layers=36, heads=64, kv_heads=8, context=131072, eps=1e-5
        ),
        "model.head_dim": Key("head_dim", 64),
        "model.qkv_bias": Key("attention_bias", True),
        "model.out_bias": Key("attention_bias", True),
        "model.sliding_window": Key("sliding_window", 128),
        "moe.d_expert": Key("intermediate_size", 2880),
        "moe.num_experts": Key("num_local_experts", 128),
        "moe.top_k": Key("num_experts_per_tok", 4),
        "moe.expert_args.slope": Key("swiglu_alpha", 1.702),
        "moe.expert_args.limit": Key("swiglu_limit", 7.0),
    }
    fixed: Mapping[str, object] = {
        "model.attention_sinks": True,
        "moe.expert": "clamped_swiglu",
        "moe.router_bias": True,
        "moe.normalize_gates": True,
    }
    rope_theta = 150_000.0
    gguf = _GptOssInLlamaCpp()

    def prepared(self, theirs: Fields) -> Fields:
        yarn = {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        }
        return theirs | {"rope_parameters": theirs.get("rope_parameters") or yarn}

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        return {"model.full_attention_layers": family.full_layers(theirs, ours, every=2)}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        is_plain = model.rope_scaling.kind == "none"
        rope = {"rope_parameters": {"rope_type": "default"}} if is_plain else {}
        return family.sliding_layer_types(model) | rope

    def tensor_table(self, model: ModelConfig, moe: MoEConfig) -> Tensors:
        def joined(name: str, which: int, transposed: bool = False) -> Tensor:
            """Each unit's gate is next to its up."""
            rows = interleaved(moe.d_expert, (1, 1), which)
            return Tensor(f"mlp.experts.{name}", transposed, rows=rows)

        own: dict[str, str | Tensor] = {
            "mixer.sinks": "self_attn.sinks",
            "ffn.router.weight": Tensor("mlp.router.weight", transposed=True),
            "ffn.router.logit_bias": "mlp.router.bias",
            "ffn.experts.gate": joined("gate_up_proj", 0, transposed=True),
            "ffn.experts.up": joined("gate_up_proj", 1, transposed=True),
            "ffn.experts.down": Tensor("mlp.experts.down_proj", transposed=True),
            "ffn.experts.gate_bias": joined("gate_up_proj_bias", 0),
            "ffn.experts.up_bias": joined("gate_up_proj_bias", 1),
            "ffn.experts.down_bias": "mlp.experts.down_proj_bias",
        }
        return family.any_of(family.DECODER_TENSORS, family.in_layers(own))
