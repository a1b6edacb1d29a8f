"""How GGUF spells our settings and parameters, and what llama.cpp can compute of each family."""

import dataclasses
from collections.abc import Mapping

from moe_jax.schema import Fields, Value

# For each of our effective settings, its keys after the architecture's name.
_KEYS = {
    "model.vocab_size": ("vocab_size",),
    "model.d_model": ("embedding_length",),
    "model.num_layers": ("block_count",),
    "model.num_heads": ("attention.head_count",),
    "model.num_kv_heads": ("attention.head_count_kv",),
    "model.head_dim": ("attention.key_length", "attention.value_length", "rope.dimension_count"),
    "model.norm_eps": ("attention.layer_norm_rms_epsilon",),
    "model.rope_theta": ("rope.freq_base",),
    "model.d_dense": ("feed_forward_length",),
    "moe.d_expert": ("feed_forward_length", "expert_feed_forward_length"),
    "moe.num_experts": ("expert_count",),
    "moe.top_k": ("expert_used_count",),
    "moe.d_shared": ("expert_shared_feed_forward_length",),
}
_NEVER_READ = {"model.sliding_window": None, "model.clip_qkv": None}

ROPE_FACTORS = "rope_freqs.weight"
ROTATED = ("mixer.queries", "mixer.keys", "mixer.query_bias", "mixer.key_bias")

_TENSORS = {
    "embedding": "token_embd.weight",
    "norm.scale": "output_norm.weight",
    "head": "output.weight",
}
_BLOCK_TENSORS = {
    "mixer_norm.scale": "attn_norm.weight",
    "mixer.queries": "attn_q.weight",
    "mixer.keys": "attn_k.weight",
    "mixer.values": "attn_v.weight",
    "mixer.out": "attn_output.weight",
    "mixer.query_bias": "attn_q.bias",
    "mixer.key_bias": "attn_k.bias",
    "mixer.value_bias": "attn_v.bias",
    "mixer.out_bias": "attn_output.bias",
    "mixer.query_norm.scale": "attn_q_norm.weight",
    "mixer.key_norm.scale": "attn_k_norm.weight",
    "ffn_norm.scale": "ffn_norm.weight",
    "ffn.gate": "ffn_gate.weight",
    "ffn.up": "ffn_up.weight",
    "ffn.down": "ffn_down.weight",
    "ffn.router.weight": "ffn_gate_inp.weight",
    "ffn.experts.gate": "ffn_gate_exps.weight",
    "ffn.experts.up": "ffn_up_exps.weight",
    "ffn.experts.down": "ffn_down_exps.weight",
    "ffn.shared.gate": "ffn_gate_shexp.weight",
    "ffn.shared.up": "ffn_up_shexp.weight",
    "ffn.shared.down": "ffn_down_shexp.weight",
    "ffn.shared_gate": "ffn_gate_inp_shexp.weight",
}


def tensor_name(parameter: str) -> str:
    """Of a parameter such as `blocks.0.ffn.experts.up`."""
    if parameter in _TENSORS:
        return _TENSORS[parameter]
    _, layer, within = parameter.split(".", 2)
    return f"blk.{layer}.{_BLOCK_TENSORS[within]}"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One of llama.cpp's models, which computes only a part of what a family can describe.

    Attributes:
        name: as in `general.architecture`.
        keys: our settings that only it reads, each with its key.
        only: our settings that have one value in it.
        full_width: those of "model.num_heads" and "model.num_kv_heads" whose heads together must
            be as wide as the model.
        interleaves_rope: whether RoPE rotates neighbouring values, and not a head's two halves.
        has_rope_factors: whether it reads a factor for each of RoPE's frequencies.
        needs_head: whether a head that is tied to the embedding must be stored again.
    """

    name: str
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    only: Mapping[str, Value] = dataclasses.field(default_factory=dict)
    full_width: tuple[str, ...] = ()
    interleaves_rope: bool = False
    has_rope_factors: bool = False
    needs_head: bool = False

    def lacks(self, settings: Fields) -> list[str]:
        """Those of a model's effective settings that it would not honour."""
        only = {**_NEVER_READ, **self.only}
        names = [name for name, value in only.items() if settings.get(name) != value]
        if 0 < len(settings["model.dense_layers"]) < settings["model.num_layers"]:
            names.append("model.dense_layers")
        head_size = settings["model.head_dim"]
        names += [
            n for n in self.full_width if settings[n] * head_size != settings["model.d_model"]
        ]
        kinds = ("none", "linear", "llama3") if self.has_rope_factors else ("none", "linear")
        if settings["model.rope_scaling.kind"] not in kinds:
            names.append("model.rope_scaling.kind")
        return [f"{name}={settings.get(name)}" for name in names]

    @property
    def _all_keys(self) -> dict[str, tuple[str, ...]]:
        return _KEYS | {name: (key,) for name, key in self.keys.items()}

    def settings(self, own: Fields) -> Fields:
        """From a file's keys, without the architecture's name. To llama.cpp, 0 means unset."""
        return {name: own[keys[0]] for name, keys in self._all_keys.items() if own.get(keys[0])}

    def metadata(self, settings: Fields) -> Fields:
        """The keys for a model's effective settings."""
        return {
            f"{self.name}.{key}": settings[name]
            for name, own in self._all_keys.items()
            for key in own
            if settings.get(name) is not None
        }


LLAMA = Architecture("llama", interleaves_rope=True, has_rope_factors=True)
