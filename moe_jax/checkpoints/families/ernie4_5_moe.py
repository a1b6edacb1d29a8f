"""ERNIE 4.5: softmax scores with a selection bias, shared experts and interleaved RoPE."""

from collections.abc import Mapping

from moe_jax.checkpoints.families import family
from moe_jax.checkpoints.tables import Conversion, Key, Tensor
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import require
from moe_jax.registry import register_family
from moe_jax.schema import Fields

# transformers takes these keys too, and prefers them.
_ALIASES = {"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"}
_ONE_ROW = Conversion(lambda stored: stored[0], lambda ours: ours[None])


def _selection_bias(within: str) -> family.Tensors:
    name = f"{within}.moe_statics.e_score_correction_bias"
    return family.in_layers({"ffn.router.bias": Tensor(name, conversion=_ONE_ROW, is_exact=True)})


@register_family("ernie4_5_moe")
class Ernie45Moe(family.Family):
    architecture = "Ernie4_5_MoeForCausalLM"
    keys: Mapping[str, Key] = {
        **family.size_keys(
            vocab=103424, width=2560, layers=28, heads=20, kv_heads=4, context=131072, eps=1e-5
        ),
        **family.HEAD_DIM_KEY,
        "model.tie_embeddings": Key("tie_word_embeddings", True),
        "model.d_dense": Key("intermediate_size", 12288),
        "moe.d_expert": Key("moe_intermediate_size", 1536),
        "moe.num_experts": Key("moe_num_experts", 64),
        "moe.top_k": Key("moe_k", 6),
        "moe.num_shared_experts": Key("moe_num_shared_experts", 2),
    }
    fixed: Mapping[str, object] = {
        "model.rope_interleaved": True,
        "moe.normalize_gates": True,
        "moe.selection_bias": True,
    }
    # `use_bias` would also give biases to the head and to all blocks but the routed experts.
    only: Mapping[str, tuple[object, ...]] = {
        **family.Family.only,
        "use_bias": (False,),
        "moe_norm_min": (1e-12,),
    }
    rope_theta = 500000.0
    skipped = r"model\.mtp_"
    tensors = family.any_of(
        family.DECODER_TENSORS,
        family.MLP_EXPERT_TENSORS,
        family.shared_expert("mlp.shared_experts"),
        _selection_bias("mlp"),
        _selection_bias("mlp.gate"),
    )

    def prepared(self, theirs: Fields) -> Fields:
        return theirs | {key: theirs[alias] for alias, key in _ALIASES.items() if alias in theirs}

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        layers = range(ours["model.num_layers"])
        first = theirs.get("moe_layer_start_index", 1)
        last = theirs.get("moe_layer_end_index", -1)
        every = theirs.get("moe_layer_interval", 1)
        require(isinstance(first, int), "moe_layer_start_index must be an integer")
        require(isinstance(last, int), "moe_layer_end_index must be an integer")
        require(
            isinstance(every, int) and every > 0, "moe_layer_interval must be a positive integer"
        )
        last = len(layers) - 1 if last == -1 else last
        dense = [i for i in layers if (i + 1) % every or not first <= i <= last]
        return {"model.dense_layers": dense}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        sparse = [i for i in range(model.num_layers) if i not in model.dense_layers]
        return {
            "moe_layer_start_index": min(sparse, default=model.num_layers),
            "moe_layer_end_index": max(sparse, default=-1),
            "moe_layer_interval": sparse[1] - sparse[0] if len(sparse) > 1 else 1,
        }
