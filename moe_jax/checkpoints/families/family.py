"""What a family says about its checkpoints, and what most families have in common."""

import re
from collections.abc import Mapping

import numpy as np

from moe_jax.checkpoints.gguf.architecture import Architecture
from moe_jax.checkpoints.tables import Key, Tensor, Tensors, with_prefix
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import require
from moe_jax.schema import Fields, Value

_LAYER_NUMBER = re.compile(r"model\.layers\.(\d{1,9})\.")


def size_keys(
    *,
    vocab: int,
    width: int,
    layers: int,
    heads: int,
    kv_heads: int | None,
    context: int,
    eps: float,
) -> dict[str, Key]:
    """The keys that every family has, with one family's defaults."""
    return {
        "model.vocab_size": Key("vocab_size", vocab),
        "model.d_model": Key("hidden_size", width),
        "model.num_layers": Key("num_hidden_layers", layers),
        "model.num_heads": Key("num_attention_heads", heads),
        "model.num_kv_heads": Key("num_key_value_heads", kv_heads),
        "model.max_positions": Key("max_position_embeddings", context),
        "model.norm_eps": Key("rms_norm_eps", eps),
        "model.tie_embeddings": Key("tie_word_embeddings", False),
    }


HEAD_DIM_KEY = {"model.head_dim": Key("head_dim")}
ATTENTION_BIAS_KEYS = {
    "model.qkv_bias": Key("attention_bias", False),
    "model.out_bias": Key("attention_bias", False),
}


def layers_of_kind(theirs: Fields, key: str, usual: list[str], kind: str, other: str) -> list[int]:
    """The layers that the list under `key`, or else the `usual` one, gives as `kind`."""
    kinds = theirs.get(key) or usual
    require(
        len(kinds) == len(usual) and all(own in (kind, other) for own in kinds),
        f"{key} must be one of {kind}, {other} for each layer",
    )
    return [layer for layer, own in enumerate(kinds) if own == kind]


def full_layers(
    theirs: Fields, ours: Fields, every: int, others: str = "sliding_attention"
) -> list[int]:
    """The layers with full attention. Without `layer_types`, they are the last of `every` few."""
    layers = range(1, ours["model.num_layers"] + 1)
    usual = [others if layer % every else "full_attention" for layer in layers]
    return layers_of_kind(theirs, "layer_types", usual, "full_attention", others)


def has_window(model: ModelConfig) -> list[bool]:
    return [model.window(layer) is not None for layer in range(model.num_layers)]


def sliding_layer_types(model: ModelConfig) -> Fields:
    kinds = ["sliding_attention" if own else "full_attention" for own in has_window(model)]
    return {"layer_types": kinds}


def in_layers(names: Mapping[str, str | Tensor]) -> Tensors:
    """For parameters of a block that have one tensor each, which is named within its layer."""
    return with_prefix("model.layers.{layer}.", names)


DECODER_TENSORS: Tensors = {
    "embedding": (Tensor("model.embed_tokens.weight"),),
    "norm.scale": (Tensor("model.norm.weight"),),
    "head": (Tensor("lm_head.weight"),),
    **in_layers(
        {
            "mixer_norm.scale": "input_layernorm.weight",
            "ffn_norm.scale": "post_attention_layernorm.weight",
            "mixer.queries": "self_attn.q_proj.weight",
            "mixer.keys": "self_attn.k_proj.weight",
            "mixer.values": "self_attn.v_proj.weight",
            "mixer.out": "self_attn.o_proj.weight",
            "mixer.query_bias": "self_attn.q_proj.bias",
            "mixer.key_bias": "self_attn.k_proj.bias",
            "mixer.value_bias": "self_attn.v_proj.bias",
            "mixer.out_bias": "self_attn.o_proj.bias",
            "mixer.query_norm.scale": "self_attn.q_norm.weight",
            "mixer.key_norm.scale": "self_attn.k_norm.weight",
            "ffn.gate": "mlp.gate_proj.weight",
            "ffn.up": "mlp.up_proj.weight",
            "ffn.down": "mlp.down_proj.weight",
        }
    ),
}


def router_tensor(name: str) -> Tensors:
    return {"ffn.router.weight": (Tensor(f"model.layers.{{layer}}.{name}", transposed=True),)}


def separate_experts(within: str, gate: str, up: str, down: str) -> Tensors:
    """Experts that each have three tensors of their own."""
    names = {"gate": gate, "up": up, "down": down}
    return in_layers(
        {f"ffn.experts.{ours}": f"{within}.{{expert}}.{own}.weight" for ours, own in names.items()}
    )


def fused_experts(gate_and_up: str, down: str) -> Tensors:
    """Experts in two tensors for the whole layer."""
    layer = "model.layers.{layer}."
    return {
        "ffn.experts.gate": (Tensor(layer + gate_and_up, part=(0, 2)),),
        "ffn.experts.up": (Tensor(layer + gate_and_up, part=(1, 2)),),
        "ffn.experts.down": (Tensor(layer + down),),
    }


def shared_expert(within: str) -> Tensors:
    names = ("gate", "up", "down")
    return in_layers({f"ffn.shared.{name}": f"{within}.{name}_proj.weight" for name in names})


def any_of(*tables: Tensors) -> Tensors:
    """Joins tables. A parameter that several have may go by any of its names."""
    joined: dict[str, tuple[Tensor, ...]] = {}
    for table in tables:
        for parameter, tensors in table.items():
            joined[parameter] = joined.get(parameter, ()) + tensors
    return joined


# As transformers 5 has them in memory, and as most checkpoints have them on disk.
MLP_EXPERT_TENSORS = any_of(
    router_tensor("mlp.gate.weight"),
    separate_experts("mlp.experts", "gate_proj", "up_proj", "down_proj"),
    fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)


class Family:
    """How one `model_type` of Hugging Face spells our settings and our parameters.

    A subclass sets these attributes, and overrides a method only where a table will not do.

    Attributes:
        architecture: its class in transformers.
        text_type: if its checkpoints are multimodal, the `model_type` of the text model alone.
        keeps_wrapper: whether `AutoModelForCausalLM` loads such a checkpoint whole, in which case
            an adapter's names have `language_model` in them.
        other_types: further values of `model_type` that mean this family.
        keys: for each of our fields, its key in `config.json`.
        fixed: our fields that have one value in the whole family.
        only: the keys of `config.json` for which only certain values are supported, with those.
        rope_theta: what applies when `config.json` has no `rope_theta`.
        rope_share: if RoPE may rotate only a part of a head, the default `partial_rotary_factor`.
        skipped: a regular expression for how the names of tensors begin that are not read.
        has_mtp_layers: whether layers past the last one predict further tokens, and are not read.
        tensors: for each of our parameters, the tensors that it may be stored as. An export takes
            the first, and a LoRA adapter the last, which should be as transformers holds it in
            memory. A block's parameters are named within the block, as in `ffn.router.weight`.
        gguf: its architecture in llama.cpp, if it can be exported as GGUF. This is not inherited.
    """

    architecture: str
    text_type: str | None = None
    keeps_wrapper = False
    other_types: tuple[str, ...] = ()
    keys: Mapping[str, Key]
    fixed: Mapping[str, Value] = {}
    only: Mapping[str, tuple[Value, ...]] = {
        "hidden_act": ("silu", "swish"),
        "mlp_bias": (False,),
        "is_causal": (True,),
        "per_layer_config": ({},),
    }
    rope_theta: float = 1e4
    rope_share: float | None = None
    skipped: str | None = None
    has_mtp_layers = False
    tensors: Tensors = DECODER_TENSORS
    gguf: Architecture | None = None

    @property
    def has_experts(self) -> bool:
        return "moe.num_experts" in self.keys

    def prepared(self, theirs: Fields) -> Fields:
        """A `config.json` as it is to be read, for a family whose defaults or spellings are odd."""
        return theirs

    def read_settings(self, theirs: Fields, ours: Fields) -> Fields:
        """Our fields that `keys` cannot give, such as `model.dense_layers`, from a `config.json`.

        `ours` are those that `keys` and `fixed` have given.
        """
        all_layers = tuple(range(ours["model.num_layers"]))
        return {} if self.has_experts else {"model.dense_layers": all_layers}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        """The keys that `read_settings` reads."""
        return {}

    def tensor_table(self, model: ModelConfig, moe: MoEConfig) -> Tensors:
        """`tensors`, for a family whose table depends on a model's sizes."""
        return self.tensors

    def skips(self, tensor: str, num_layers: int) -> bool:
        if self.skipped and re.match(self.skipped, tensor):
            return True
        layer = _LAYER_NUMBER.match(tensor)
        return self.has_mtp_layers and layer is not None and int(layer[1]) >= num_layers

    def stored_config(self, moe: MoEConfig) -> MoEConfig:
        """A config of this family that can compute the same. Its extra parameters get zeros."""
        return moe

    def stored_array(self, parameter: str, array: np.ndarray, moe: MoEConfig) -> np.ndarray:
        """A parameter of a model with the config `moe`, as `stored_config` needs it."""
        return array
