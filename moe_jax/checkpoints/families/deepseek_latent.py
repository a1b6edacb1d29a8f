"""The latent attention that DeepSeek's and GLM's families share. This is no family of its own."""

import math
from collections.abc import Mapping

from moe_jax.checkpoints import hf_rope
from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.deepseek_moe import DeepSeekMoE, DeepSeekMoEInLlamaCpp
from moe_jax.checkpoints.families.family import Key, Tensor, Tensors
from moe_jax.checkpoints.gguf.architecture import Shapes, in_blocks
from moe_jax.checkpoints.tables import Conversion, interleaved
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.schema import Fields

_LITE_DEPTHS = (26, 27)  # llama.cpp takes models of so many layers to have no query rank.


def latent_keys(*, query_rank: int, value_dim: int) -> dict[str, Key]:
    return {
        "model.latent.kv_rank": Key("kv_lora_rank", 512),
        "model.latent.query_rank": Key("q_lora_rank", query_rank),
        "model.latent.value_dim": Key("v_head_dim", value_dim),
        "model.rope_dim": Key("qk_rope_head_dim", 64),
    }


def _head_settings(size: int, rope: Fields) -> Fields:
    """These families make up for a stretched RoPE in the scale of all of a head's scores."""
    is_stretched = rope.get("rope_type", rope.get("type", "default")) != "default"
    weight = rope.get("mscale_all_dim") if is_stretched else None
    growth = hf_rope.yarn_growth(rope["factor"], weight) if weight else 1
    return {"model.head_dim": size, "model.attention_scale": size**-0.5 * growth**2}


def _yarn_weight(growth: float, factor: float) -> float:
    """The inverse of `hf_rope.yarn_growth`."""
    return round((growth - 1) / (0.1 * math.log(factor)), 12) if factor > 1 else 0.0


def _weight_of_scale(head_size: int, scale: float, factor: float) -> float:
    return _yarn_weight(math.sqrt(scale * head_size**0.5), factor)


def _keys_and_values(model: ModelConfig, name: str) -> dict[str, Tensor]:
    """One tensor has each head's rows for its key, and then those for its value."""
    heads = model.num_heads
    rank = model.latent.kv_rank or 0
    plain = model.head_size - model.rotated_size
    sizes = (plain, model.value_size)
    each_transposed = Conversion(
        lambda stored: stored.reshape(heads, plain, rank).mT.reshape(-1, plain),
        lambda ours: ours.reshape(heads, rank, plain).mT.reshape(-1, rank),
    )
    return {
        "mixer.keys": Tensor(name, rows=interleaved(heads, sizes, 0), conversion=each_transposed),
        "mixer.values": Tensor(name, rows=interleaved(heads, sizes, 1)),
    }


class DeepSeekInLlamaCpp(DeepSeekMoEInLlamaCpp):
    name = "deepseek2"
    keys: Mapping[str, str] = {
        **DeepSeekMoEInLlamaCpp.keys,
        "model.latent.kv_rank": "attention.kv_lora_rank",
        "model.latent.query_rank": "attention.q_lora_rank",
    }
    only: Mapping[str, object] = {"model.rope_interleaved": True}
    neutral: Mapping[str, object] = {"attention.temperature_scale": 0}
    checked_keys = ()

    def only_yarn(self, factor: float) -> Fields:
        return super().only_yarn(factor) | {"amplitude": 1.0}

    def lacks(self, settings: Fields) -> list[str]:
        names = []
        if settings["model.num_layers"] in _LITE_DEPTHS and settings["model.latent.query_rank"]:
            names.append("model.latent.query_rank")
        scale = settings["model.attention_scale"]
        factor = settings.get("model.rope_scaling.factor", 1)
        has_weight = _weight_of_scale(settings["model.head_dim"], scale, factor) > 0
        if settings["model.rope_scaling.kind"] != ("yarn" if has_weight else "none"):
            names.append("model.rope_scaling.kind")
        return super().lacks(settings) + [f"{name}={settings[name]}" for name in names]

    def rope_table(self, own: Fields) -> Fields:
        weight = round(10 * own.get("rope.scaling.yarn_log_multiplier", 0), 6)
        return super().rope_table(own) | {"mscale": weight, "mscale_all_dim": weight}

    def read_settings(self, own: Fields, shapes: Shapes) -> Fields:
        # Older files have a head's sizes where newer ones have the latent's.
        key_size, value_size = (
            own.get(f"attention.{name}_length_mla") or own[f"attention.{name}_length"]
            for name in ("key", "value")
        )
        return {
            **super().read_settings(own, shapes),
            **_head_settings(key_size, self.rope_table(own)),
            "model.num_kv_heads": None,
            "model.latent.value_dim": value_size,
        }

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        latent = model.latent
        assert latent.kv_rank
        weight = _weight_of_scale(model.head_size, model.score_scale, model.rope_scaling.factor)
        return super().write_settings(model, moe) | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": latent.query_rank or 0,
            "attention.key_length": latent.kv_rank + model.rotated_size,
            "attention.value_length": latent.kv_rank,
            "attention.key_length_mla": model.head_size,
            "attention.value_length_mla": model.value_size,
            "rope.scaling.yarn_log_multiplier": 0.1 * weight,
        }

    def tensor_table(self, model: ModelConfig) -> Tensors:
        own: dict[str, str | Tensor] = {
            "mixer.query_latent": "attn_q_a.weight",
            "mixer.query_norm.scale": "attn_q_a_norm.weight",
            "mixer.queries": "attn_q_b.weight" if model.latent.query_rank else "attn_q.weight",
            "mixer.latent": "attn_kv_a_mqa.weight",
            "mixer.latent_norm.scale": "attn_kv_a_norm.weight",
            "mixer.keys": Tensor("attn_k_b.weight", heads=model.num_heads),
            "mixer.values": Tensor("attn_v_b.weight", heads=model.num_heads),
        }
        older = in_blocks(_keys_and_values(model, "attn_kv_b.weight"))
        return {**super().tensor_table(model), **family.any_of(in_blocks(own), older)}


class LatentFamily(DeepSeekMoE):
    """Attributes:
    unrotated_size: of a head, if `config.json` does not say.
    """

    unrotated_size = 128
    only: Mapping[str, tuple[object, ...]] = {**DeepSeekMoE.only, "attention_bias": (False,)}

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        size = theirs.get("qk_nope_head_dim", self.unrotated_size) + ours["model.rope_dim"]
        return super().read_settings(theirs, ours) | _head_settings(
            size, hf_rope.rope_table(theirs)
        )

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        own: Fields = {"qk_nope_head_dim": model.head_size - model.rotated_size}
        scaling = model.rope_scaling
        weight = _weight_of_scale(model.head_size, model.score_scale, scaling.factor)
        if weight and scaling.kind != "none":
            # DeepSeek's own code takes the amplitude as the ratio of what these two give.
            growth = scaling.amplitude * hf_rope.yarn_growth(scaling.factor, weight)
            weights = {"mscale": _yarn_weight(growth, scaling.factor), "mscale_all_dim": weight}
            own["rope_scaling"] = hf_rope.write_scaling(scaling) | weights
        return super().write_settings(model, moe) | own

    def tensor_table(self, model: ModelConfig, moe: MoEConfig) -> Tensors:
        queries = "q_b_proj" if model.latent.query_rank else "q_proj"
        own: dict[str, str | Tensor] = {
            "mixer.query_latent": "self_attn.q_a_proj.weight",
            "mixer.query_norm.scale": "self_attn.q_a_layernorm.weight",
            "mixer.queries": f"self_attn.{queries}.weight",
            "mixer.latent": "self_attn.kv_a_proj_with_mqa.weight",
            "mixer.latent_norm.scale": "self_attn.kv_a_layernorm.weight",
            **_keys_and_values(model, "self_attn.kv_b_proj.weight"),
        }
        return {**self.tensors, **family.in_layers(own)}
