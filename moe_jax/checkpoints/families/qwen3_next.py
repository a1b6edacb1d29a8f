"""Qwen3-Next, which computes as Qwen3.5 does, but joins DeltaNet's projections by key head."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.families.family import Key, Tensor, Tensors
from moe_jax.checkpoints.families.qwen3_5_moe import (
    HYBRID_SETTINGS,
    Qwen35MoE,
    QwenHybridInLlamaCpp,
)
from moe_jax.checkpoints.families.qwen3_moe import dense_layers
from moe_jax.checkpoints.gguf.architecture import in_blocks
from moe_jax.checkpoints.tables import interleaved
from moe_jax.config import DeltaConfig, ModelConfig, MoEConfig
from moe_jax.registry import register_family
from moe_jax.schema import Fields


def _joined(sizes: DeltaConfig, wide: str, narrow: str) -> dict[str, Tensor]:
    groups = sizes.key_heads
    heads = sizes.value_heads // groups
    pieces = (sizes.key_dim, sizes.key_dim, heads * sizes.value_dim, heads * sizes.value_dim)
    return {
        "mixer.inputs": Tensor(wide, rows=interleaved(groups, pieces, 0, 1, 2)),
        "mixer.gates": Tensor(wide, rows=interleaved(groups, pieces, 3)),
        "mixer.strengths": Tensor(narrow, rows=interleaved(groups, (heads, heads), 0)),
        "mixer.steps": Tensor(narrow, rows=interleaved(groups, (heads, heads), 1)),
    }


class _Qwen3NextInLlamaCpp(QwenHybridInLlamaCpp):
    name = "qwen3next"

    def tensor_table(self, model: ModelConfig) -> Tensors:
        table = super().tensor_table(model)
        joined = in_blocks(_joined(model.delta, "ssm_in.weight", "ssm_ba.weight"))
        # Only older files have the wide ones joined.
        wide = {name: table[name] + joined[name] for name in ("mixer.inputs", "mixer.gates")}
        return {**table, **joined, **wide}


@register_family("qwen3_next")
class Qwen3Next(Qwen35MoE):
    architecture = "Qwen3NextForCausalLM"
    text_type = None
    keys: Mapping[str, Key] = {
        **Qwen35MoE.keys,
        **family.size_keys(
            vocab=151936, width=2048, layers=48, heads=16, kv_heads=2, context=32768, eps=1e-6
        ),
        "model.d_dense": Key("intermediate_size", 5632),
        "moe.num_experts": Key("num_experts", 512),
        "moe.top_k": Key("num_experts_per_tok", 10),
        "moe.normalize_gates": Key("norm_topk_prob", True),
    }
    fixed = HYBRID_SETTINGS
    gguf = _Qwen3NextInLlamaCpp()

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        dense = dense_layers(theirs, ours["model.num_layers"])
        return super().read_settings(theirs, ours) | {"model.dense_layers": dense}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        dense = sorted(set(model.dense_layers))
        return super().write_settings(model, moe) | {"mlp_only_layers": dense}

    def projections(self, model: ModelConfig) -> Mapping[str, str | Tensor]:
        names = (f"linear_attn.in_proj_{own}.weight" for own in ("qkvz", "ba"))
        return _joined(model.delta, *names)
