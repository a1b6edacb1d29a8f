"""Gemma 4's MoE models. Beside the experts is a dense block, which is our shared expert."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Family, Key, Tensor
from moe_jax.checkpoints.gguf.architecture import ROPE_FACTORS, Architecture, Shapes, in_blocks
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import require
from moe_jax.model.mixers.rope import Rope
from moe_jax.registry import register_family
from moe_jax.schema import Fields

_NEVER_TURNS = 1e30  # As one of llama.cpp's RoPE factors.
_FULL = "model.full_attention."


def _derived(d_model: int, eps: float) -> Fields:
    return {"model.embedding_scale": d_model**0.5, "moe.branch_norm_eps": eps}


def _same_in_all[Value](values: list[Value], name: str, default: Value) -> Value:
    require(
        values.count(next(iter(values), default)) == len(values),
        f"{name} differs within a kind of layer",
    )
    return next(iter(values), default)


class _Gemma4InLlamaCpp(Architecture):
    name = "gemma4"
    keys: Mapping[str, str] = {
        "model.sliding_window": "attention.sliding_window",
        "model.logit_cap": "final_logit_softcapping",
    }
    only: Mapping[str, object] = {"model.qkv_bias": False}
    neutral: Mapping[str, object] = {
        "embedding_length_per_layer_input": 0,
        "attention.shared_kv_layers": 0,
    }
    tensors = in_blocks(
        {
            "scale": "layer_output_scale.weight",
            "mixer_output_norm.scale": "post_attention_norm.weight",
            "ffn_output_norm.scale": "post_ffw_norm.weight",
            "ffn.shared_input_scale": "ffn_norm.weight",
            "ffn.shared_output_norm.scale": "post_ffw_norm_1.weight",
            "ffn.expert_input_scale": "pre_ffw_norm_2.weight",
            "ffn.expert_output_norm.scale": "post_ffw_norm_2.weight",
            "ffn.router.input_scale": "ffn_gate_inp.scale",
            "ffn.router.gate_scale": "ffn_down_exps.scale",
            **{f"ffn.shared.{own}": f"ffn_{own}.weight" for own in ("gate", "up", "down")},
        }
    )

    def read_settings(self, own: Fields, shapes: Shapes) -> Fields:
        count = own["block_count"]
        full = self.last_of_pattern(own["attention.sliding_window_pattern"], count)
        heads = np.broadcast_to(own["attention.head_count_kv"], count).tolist()
        full_heads = _same_in_all([heads[i] for i in full], "head_count_kv", heads[0])
        others = [number for layer, number in enumerate(heads) if layer not in full]
        return _derived(own["embedding_length"], own["attention.layer_norm_rms_epsilon"]) | {
            "model.full_attention_layers": full,
            "model.head_dim": own["attention.key_length_swa"],
            "model.num_kv_heads": _same_in_all(others, "head_count_kv", full_heads),
            "model.rope_theta": own.get("rope.freq_base_swa", 1e4),
            "moe.d_shared": shapes["blk.0.ffn_down.weight"][-1],
            _FULL + "head_dim": own["attention.key_length"],
            _FULL + "num_kv_heads": full_heads,
            _FULL + "rope_theta": own["rope.freq_base"],
            _FULL + "keys_as_values": any(f"blk.{i}.attn_v.weight" not in shapes for i in full),
        }

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        head_size, kv_heads, theta = model.heads(has_window=False)
        slides = family.has_window(model)
        sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return {
            **self.neutral,
            **dict.fromkeys(sizes, head_size),
            **{f"{key}_swa": model.head_size for key in sizes},
            "feed_forward_length": moe.shared_width,
            "final_logit_softcapping": model.logit_cap or 0.0,  # Its default is a cap of 30.
            "attention.head_count_kv": [model.kv_heads if own else kv_heads for own in slides],
            "attention.sliding_window": model.sliding_window or 1,
            "attention.sliding_window_pattern": slides,
            "rope.freq_base": theta,
            "rope.freq_base_swa": model.rope_theta,
        }

    def rope_factors(self, model: ModelConfig) -> np.ndarray:
        head_size, _, theta = model.heads(has_window=False)
        rope = Rope(head_size, theta, share=model.full_attention.rope_share)
        return np.minimum(rope.slowdowns(), _NEVER_TURNS)

    def with_rope_factors(self, model: ModelConfig, factors: np.ndarray) -> ModelConfig:
        full = dataclasses.replace(model.full_attention, rope_share=float(np.mean(factors == 1)))
        model = dataclasses.replace(model, full_attention=full)
        is_known = np.array_equal(self.rope_factors(model), factors)
        require(is_known, f"its {ROPE_FACTORS} are not those of Gemma 4")
        return model


@register_family("gemma4")
class Gemma4(Family):
    architecture = "Gemma4ForCausalLM"
    text_type = "gemma4_text"
    keeps_wrapper = True
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=262144, width=2304, layers=30, heads=8, kv_heads=4, context=131072, eps=1e-6
        ),
        **family.ATTENTION_BIAS_KEYS,
        "model.tie_embeddings": Key("tie_word_embeddings", True),
        "model.head_dim": Key("head_dim", 256),
        "model.sliding_window": Key("sliding_window", 512),
        "model.logit_cap": Key("final_logit_softcapping"),
        _FULL + "keys_as_values": Key("attention_k_eq_v", False),
        "moe.d_shared": Key("intermediate_size", 9216),
        "moe.d_expert": Key("moe_intermediate_size"),
        "moe.num_experts": Key("num_experts"),
        "moe.top_k": Key("top_k_experts"),
    }
    fixed: Mapping[str, object] = {
        **dict.fromkeys(("model.value_norm", "model.output_norms", "model.layer_scales"), True),
        "model.qk_norm": "head",
        "model.attention_scale": 1.0,
        "moe.expert": "geglu",
        "moe.router": "scaled",
        "moe.normalize_gates": True,
        "moe.num_shared_experts": 1,
    }
    only: Mapping[str, tuple[object, ...]] = {
        "enable_moe_block": (True,),
        "hidden_size_per_layer_input": (0,),
        "num_kv_shared_layers": (0,),
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": ("vision",),
        "is_causal": (True,),
        "rope_type": ("default",),
        "rope_scaling": (),
    }
    skipped = r"model\.(vision_tower|audio_tower|embed_vision|embed_audio)\."
    gguf = _Gemma4InLlamaCpp()
    tensors = family.any_of(
        family.DECODER_TENSORS,
        family.fused_experts("experts.gate_up_proj", "experts.down_proj"),
        family.in_layers(
            {
                "scale": "layer_scalar",
                "mixer_output_norm.scale": "post_attention_layernorm.weight",
                "ffn_output_norm.scale": "post_feedforward_layernorm.weight",
                "ffn.shared_input_scale": "pre_feedforward_layernorm.weight",
                "ffn.shared_output_norm.scale": "post_feedforward_layernorm_1.weight",
                "ffn.expert_input_scale": "pre_feedforward_layernorm_2.weight",
                "ffn.expert_output_norm.scale": "post_feedforward_layernorm_2.weight",
                "ffn.router.weight": Tensor("router.proj.weight", transposed=True),
                "ffn.router.input_scale": "router.scale",
                "ffn.router.gate_scale": "router.per_expert_scale",
            }
        ),
        family.shared_expert("mlp"),
    )

    def prepared(self, theirs: Fields) -> Fields:
        """The sliding layers' RoPE counts as the model's."""
        proportional = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        usual = {"sliding_attention": {}, "full_attention": proportional | {"rope_theta": 1e6}}
        ropes = theirs.get("rope_parameters") or usual
        require(ropes.keys() <= usual.keys(), "rope_parameters must be given by layer type")
        own = {
            "rope_parameters": ropes.get("sliding_attention"),
            "full_rope": ropes.get("full_attention") or {},
            "enable_moe_block": bool(theirs.get("enable_moe_block")),
        }
        return {"hidden_size_per_layer_input": 256} | theirs | own

    def _overrides(self, theirs: Fields, full: list[int]) -> Fields:
        """The keys that have other values in the layers without a window."""
        if "per_layer_config" not in theirs:
            heads = theirs.get("attention_k_eq_v") and theirs.get("num_global_key_value_heads")
            return {"head_dim": theirs.get("global_head_dim", 512), "num_key_value_heads": heads}
        by_layer = {int(n): own for n, own in (theirs["per_layer_config"] or {}).items() if own}
        own = _same_in_all([by_layer.get(layer, {}) for layer in full], "per_layer_config", {})
        require(
            by_layer.keys() <= set(full) and own.keys() <= {"head_dim", "num_key_value_heads"},
            "per_layer_config may set only the heads of the layers with full attention",
        )
        return own

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        last = ours["model.num_layers"] - 1  # transformers never gives it a window.
        full = sorted({*family.full_layers(theirs, ours, every=6), last})
        own = self._overrides(theirs, full)
        rope = theirs["full_rope"]
        kind = rope.get("rope_type", "default")
        require(
            kind in ("default", "proportional") and rope.get("factor", 1) == 1,
            f"for full_attention, rope_parameters={rope} is not supported",
        )
        share = rope.get("partial_rotary_factor", 1.0) if kind == "proportional" else 1.0
        return _derived(ours["model.d_model"], ours["model.norm_eps"]) | {
            "model.full_attention_layers": full,
            _FULL + "head_dim": own.get("head_dim"),
            _FULL + "num_kv_heads": own.get("num_key_value_heads") or None,
            _FULL + "rope_theta": rope.get("rope_theta"),
            _FULL + "rope_share": share,
        }

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        head_size, kv_heads, theta = model.heads(has_window=False)
        share = model.full_attention.rope_share
        full = {"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": theta}
        sliding = {"rope_type": "default", "rope_theta": model.rope_theta}
        return family.sliding_layer_types(model) | {
            "enable_moe_block": True,
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "sliding_window": model.sliding_window or 512,
            "global_head_dim": head_size,
            "num_global_key_value_heads": kv_heads,
            "rope_parameters": {"sliding_attention": sliding, "full_attention": full},
        }
