"""The MoE block that DeepSeek's and GLM's families share. This is no family of its own."""

import dataclasses
from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Family, Key, Tensor
from moe_jax.checkpoints.gguf.architecture import Architecture, Shapes
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import require
from moe_jax.schema import Fields

_SCORES = {1: "softmax", 2: "sigmoid"}  # By llama.cpp's numbers.


def moe_keys(
    *, dense: int, width: int, experts: int, top_k: int | None, shared: int, scale: float
) -> dict[str, Key]:
    return {
        "model.d_dense": Key("intermediate_size", dense),
        "moe.d_expert": Key("moe_intermediate_size", width),
        "moe.num_experts": Key("n_routed_experts", experts),
        "moe.top_k": Key("num_experts_per_tok", top_k),
        "moe.num_shared_experts": Key("n_shared_experts", shared),
        "moe.routed_scale": Key("routed_scaling_factor", scale),
    }


def biased_router_keys(groups: int, top_groups: int) -> dict[str, Key]:
    return {
        "moe.num_groups": Key("n_group", groups),
        "moe.top_groups": Key("topk_group", top_groups),
        "moe.normalize_gates": Key("norm_topk_prob", True),
    }


# DeepSeek-V3's router.
BIASED_ROUTER = {"moe.scores": "sigmoid", "moe.selection_bias": True, "moe.group_top_k": 2}
BIASED_ROUTER_ONLY = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}


class DeepSeekMoEInLlamaCpp(Architecture):
    keys: Mapping[str, str] = {
        "model.rope_dim": "rope.dimension_count",
        "moe.routed_scale": "expert_weights_scale",
        "moe.num_groups": "expert_group_count",
        "moe.top_groups": "expert_group_used_count",
    }
    has_dense_layers = True
    rope_kinds = ("none", "linear", "yarn")

    def lacks(self, settings: Fields) -> list[str]:
        best = settings.get("moe.group_top_k")
        return super().lacks(settings) + ([] if best in (None, 2) else [f"moe.group_top_k={best}"])

    def read_settings(self, own: Fields, shapes: Shapes) -> Fields:
        has_bias = any("exp_probs_b" in name for name in shapes)
        number = own.get("expert_gating_func") or (2 if has_bias else 1)
        require(number in _SCORES, f"{self.name}.expert_gating_func={number} is not supported")
        return {
            "model.dense_layers": list(range(own.get("leading_dense_block_count", 0))),
            "moe.num_shared_experts": min(1, own.get("expert_shared_count", 0)),
            "moe.normalize_gates": own.get("expert_weights_norm", False),
            "moe.scores": _SCORES[number],
            "moe.selection_bias": has_bias,
            "moe.group_top_k": 2 if has_bias else 1,
        }

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        return {
            "feed_forward_length": model.d_dense,
            "leading_dense_block_count": len(set(model.dense_layers)),
            "expert_shared_count": moe.shared_width // moe.d_expert,
            "expert_weights_norm": moe.renormalizes,
            "expert_gating_func": next(n for n, own in _SCORES.items() if own == moe.scores),
        }


class DeepSeekMoE(Family):
    """Attributes:
    first_dense: how many layers are dense, if `config.json` does not say.
    """

    first_dense: int
    only: Mapping[str, tuple[object, ...]] = {**Family.only, "moe_layer_freq": (1,)}
    has_mtp_layers = True
    tensors = family.any_of(
        family.DECODER_TENSORS,
        family.MLP_EXPERT_TENSORS,
        family.shared_expert("mlp.shared_experts"),
        family.in_layers(
            {"ffn.router.bias": Tensor("mlp.gate.e_score_correction_bias", is_exact=True)}
        ),
    )

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        first = theirs.get("first_k_dense_replace", self.first_dense)
        return {"model.dense_layers": list(range(min(first, ours["model.num_layers"])))}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        return {
            "first_k_dense_replace": len(set(model.dense_layers)),
            "num_nextn_predict_layers": 0,
            **{key: own[0] for key, own in self.only.items() if key in BIASED_ROUTER_ONLY},
        }

    def stored_config(self, moe: MoEConfig) -> MoEConfig:
        """A shared expert of zeros stands for none."""
        return (
            moe
            if moe.shared_width
            else dataclasses.replace(moe, num_shared_experts=1, d_shared=None)
        )
