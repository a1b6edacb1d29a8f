"""What a family says about its checkpoints, and what most families have in common."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from moe_jax.checkpoints.gguf.architecture import Architecture
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import InputError
from moe_jax.schema import Fields, Value


class Key(NamedTuple):
    """A key of `config.json`, and the value that transformers takes if it is left out."""

    name: str
    default: Value = None


class Tensor(NamedTuple):
    """Where a checkpoint has one of our parameters.

    Attributes:
        name: `{layer}` stands for the layer's number. `{expert}` stands for an expert's, if each
            has a tensor of its own.
        transposed: whether it is stored as the transpose of ours. Not for experts.
        part: for experts whose matrices are joined by rows: which part this is, and of how many.
    """

    name: str
    transposed: bool = False
    part: tuple[int, int] = (0, 1)


Tensors = Mapping[str, tuple[Tensor, ...]]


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


def in_layers(names: Mapping[str, str]) -> Tensors:
    """For parameters of a block that have one name each, which is given within its layer."""
    return {ours: (Tensor(f"model.layers.{{layer}}.{theirs}"),) for ours, theirs in names.items()}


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
        keys: for each of our fields, its key in `config.json`.
        fixed: our fields that have one value in the whole family.
        only: the keys of `config.json` for which only certain values are supported, with those.
        rope_theta: what applies when `config.json` has no `rope_theta`.
        tensors: for each of our parameters, the tensors that it may be stored as. An export takes
            the first. A block's parameters are named within the block, as in `ffn.router.weight`.
        gguf: its architecture in llama.cpp, if it can be exported as GGUF. This is not inherited.
    """

    architecture: str
    keys: Mapping[str, Key]
    fixed: Mapping[str, Value] = {}
    only: Mapping[str, tuple[Value, ...]] = {
        "hidden_act": ("silu", "swish"),
        "mlp_bias": (False,),
        "is_causal": (True,),
        "partial_rotary_factor": (1,),
        "per_layer_config": ({},),
    }
    rope_theta: float = 1e4
    tensors: Tensors = DECODER_TENSORS
    gguf: Architecture | None = None

    @property
    def has_experts(self) -> bool:
        return "moe.num_experts" in self.keys

    def read_layers(self, theirs: Fields, num_layers: int) -> Fields:
        """Our fields for how layers differ, such as `model.dense_layers`, from a `config.json`."""
        return {} if self.has_experts else {"model.dense_layers": tuple(range(num_layers))}

    def write_layers(self, model: ModelConfig) -> Fields:
        """The keys that `read_layers` reads."""
        return {}

    def stored_config(self, moe: MoEConfig) -> MoEConfig:
        """A config of this family that can compute the same. Its extra parameters get zeros."""
        return moe

    def stored_array(self, parameter: str, array: np.ndarray, moe: MoEConfig) -> np.ndarray:
        """A parameter of a model with the config `moe`, as `stored_config` needs it."""
        return array

    def tensors_of(self, parameter: str) -> list[Tensor]:
        """What a parameter such as `blocks.0.ffn.experts.up` may be stored as."""
        layer = ""
        within = parameter
        if parameter.startswith("blocks."):
            _, layer, within = parameter.split(".", 2)
        if within not in self.tensors:
            raise InputError(f"the family {type(self).__name__} has no tensor for {within}")
        return [t._replace(name=t.name.replace("{layer}", layer)) for t in self.tensors[within]]
