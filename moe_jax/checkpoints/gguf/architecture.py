"""How GGUF spells our settings and parameters, and what llama.cpp can compute of each family."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from moe_jax.checkpoints import hf_rope
from moe_jax.checkpoints.tables import Rows, Tensor, Tensors, with_prefix
from moe_jax.config import ModelConfig, MoEConfig, RopeScaling
from moe_jax.errors import InputError, require
from moe_jax.model.mixers.rope import Rope
from moe_jax.schema import Fields, Value

type Shapes = Mapping[str, tuple[int, ...]]  # Of a file's tensors, by name.

ROPE_FACTORS = "rope_freqs.weight"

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
_UNLESS_IT_HAS_A_KEY = {"model.sliding_window": None, "model.clip_qkv": None}
# The keys under `rope.scaling`, as a Hugging Face config has them.
_ROPE_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}


def in_blocks(names: Mapping[str, str | Tensor]) -> Tensors:
    """For parameters of a block, whose names are given within it."""
    return with_prefix("blk.{layer}.", names)


def _expert_matrix(name: str, part: int) -> tuple[Tensor, ...]:
    fused = Tensor("blk.{layer}.ffn_gate_up_exps.weight", part=(part, 2))
    return Tensor(f"blk.{{layer}}.ffn_{name}_exps.weight"), fused


_TENSORS: Tensors = {
    "embedding": (Tensor("token_embd.weight"),),
    "norm.scale": (Tensor("output_norm.weight"),),
    "head": (Tensor("output.weight"),),
    "ffn.experts.gate": _expert_matrix("gate", 0),
    "ffn.experts.up": _expert_matrix("up", 1),
    **in_blocks(
        {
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
            "ffn.router.weight": Tensor("ffn_gate_inp.weight", transposed=True),
            "ffn.router.bias": "exp_probs_b.bias",
            "ffn.experts.down": "ffn_down_exps.weight",
            "ffn.shared.gate": "ffn_gate_shexp.weight",
            "ffn.shared.up": "ffn_up_shexp.weight",
            "ffn.shared.down": "ffn_down_shexp.weight",
            "ffn.shared_gate": "ffn_gate_inp_shexp.weight",
        }
    ),
}


def _with_halves_apart(heads: int, head_size: int) -> Rows:
    """llama.cpp has next to each other the two rows of a head that RoPE rotates together."""
    numbers = np.arange(heads * head_size).reshape(heads, -1, 2)
    return Rows(numbers.swapaxes(1, 2).ravel(), numbers.size)


class Architecture:
    """One of llama.cpp's models, which computes only a part of what a family can describe.

    A subclass sets these attributes, and overrides a method only where a table will not do. Keys
    are named without the architecture's name.

    Attributes:
        name: as in `general.architecture`.
        keys: our settings that only it reads, each with its key.
        only: our settings that have one value in it.
        neutral: its keys for which only one value is supported, with that.
        checked_keys: those that are not read, and must be as an export would write them.
        tensors: those that it has beside the usual ones, or under other names.
        full_width: those of "model.num_heads" and "model.num_kv_heads" whose heads together must
            be as wide as the model.
        interleaves_rope: whether its files have the rows of queries and keys reordered for RoPE.
        tiles_heads: whether they have DeltaNet's value heads in the tiled order.
        rope_kinds: the kinds of RoPE scaling that it is exported with.
        has_dense_layers: whether some of an MoE model's layers may be dense.
        needs_head: whether a head that is tied to the embedding must be stored again.
    """

    name: str
    keys: Mapping[str, str] = {}
    only: Mapping[str, Value] = {}
    neutral: Mapping[str, Value] = {}
    checked_keys: tuple[str, ...] = ("attention.value_length", "rope.dimension_count")
    tensors: Mapping[str, tuple[Tensor, ...]] = {}
    full_width: tuple[str, ...] = ()
    interleaves_rope = False
    tiles_heads = False
    rope_kinds: tuple[str, ...] = ("none", "linear")
    has_dense_layers = False
    needs_head = False

    def only_yarn(self, factor: float) -> Fields:
        """The fields of `RopeScaling` that have one value in its YaRN."""
        amplitude = hf_rope.yarn_growth(factor)
        return {"fast_turns": 32, "slow_turns": 1, "truncate": True, "amplitude": amplitude}

    def _rope_misfits(self, settings: Fields) -> list[str]:
        scaling = {
            key.rpartition(".")[2]: value
            for key, value in settings.items()
            if "rope_scaling" in key
        }
        if scaling["kind"] not in self.rope_kinds:
            return ["model.rope_scaling.kind"]
        if scaling["kind"] != "yarn":
            return []
        fixed = self.only_yarn(scaling["factor"])
        differing = (
            name for name, value in fixed.items() if not math.isclose(scaling[name], value)
        )
        return [f"model.rope_scaling.{name}" for name in differing]

    def lacks(self, settings: Fields) -> list[str]:
        """Those of a model's effective settings that it would not honour."""
        unread = {k: v for k, v in _UNLESS_IT_HAS_A_KEY.items() if k not in self.keys}
        names = [k for k, v in {**unread, **self.only}.items() if settings.get(k) != v]
        is_mixed = 0 < len(settings["model.dense_layers"]) < settings["model.num_layers"]
        if is_mixed and not self.has_dense_layers:
            names.append("model.dense_layers")
        head_size = settings["model.head_dim"]
        names += [
            n for n in self.full_width if settings[n] * head_size != settings["model.d_model"]
        ]
        return [f"{name}={settings.get(name)}" for name in names + self._rope_misfits(settings)]

    @property
    def _all_keys(self) -> dict[str, tuple[str, ...]]:
        return _KEYS | {name: (key,) for name, key in self.keys.items()}

    def settings(self, own: Fields) -> Fields:
        """Those that the tables give, from a file's keys. To llama.cpp, 0 means unset."""
        return {name: own[keys[0]] for name, keys in self._all_keys.items() if own.get(keys[0])}

    def metadata(self, settings: Fields) -> Fields:
        """The keys that the tables give, for a model's effective settings."""
        return {
            key: settings[name]
            for name, own in self._all_keys.items()
            for key in own
            if settings.get(name) is not None
        }

    def read_settings(self, own: Fields, shapes: Shapes) -> Fields:
        """Our other fields, from a file's keys and the shapes of its tensors."""
        return {}

    def write_settings(self, model: ModelConfig, moe: MoEConfig) -> Fields:
        """The keys that `read_settings` reads."""
        return {}

    def last_of_pattern(self, pattern: int | list[bool], count: int) -> list[int]:
        """The layers for which a list says False, or else the last of every so many."""
        if isinstance(pattern, int):
            return list(range(count))[pattern - 1 :: pattern] if pattern else []
        return [layer for layer in range(count) if not pattern[layer]]

    def rope_table(self, own: Fields) -> Fields:
        """A file's settings for RoPE, as a Hugging Face config has them."""
        kind = own.get("rope.scaling.type", "linear")
        factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1
        rope: Fields = {"rope_theta": own.get("rope.freq_base", 1e4)}
        if kind != "none" and (kind != "linear" or factor != 1):
            rope |= {"rope_type": kind, "factor": factor}
            keys = {f"rope.scaling.{key}": theirs for key, theirs in _ROPE_KEYS.items()}
            rope |= {theirs: own[key] for key, theirs in keys.items() if key in own}
        return rope

    def rope_factors(self, model: ModelConfig) -> np.ndarray | None:
        """What each of RoPE's frequencies is divided by, if a file must say that."""
        return None

    def with_rope_factors(self, model: ModelConfig, factors: np.ndarray) -> ModelConfig:
        """The model of a file that has those."""
        raise InputError(f"{ROPE_FACTORS} is not read for {self.name}")

    def tensor_table(self, model: ModelConfig) -> Tensors:
        table = {**_TENSORS, **self.tensors}
        heads = dict.fromkeys(("mixer.queries", "mixer.query_bias"), model.num_heads)
        heads |= dict.fromkeys(("mixer.keys", "mixer.key_bias"), model.kv_heads)
        for name, count in heads.items() if self.interleaves_rope else ():
            table[name] = (
                table[name][0]._replace(rows=_with_halves_apart(count, model.head_size)),
            )
        return table


class LlamaInLlamaCpp(Architecture):
    name = "llama"
    interleaves_rope = True
    rope_kinds = ("none", "linear", "llama3")

    def rope_factors(self, model: ModelConfig) -> np.ndarray | None:
        if model.rope_scaling.kind != "llama3":
            return None
        return Rope(model.head_size, model.rope_theta, model.rope_scaling).slowdowns()

    def with_rope_factors(self, model: ModelConfig, factors: np.ndarray) -> ModelConfig:
        """A file has only what Llama 3's scaling makes of each frequency, and not its settings."""

        def factors_of(scaling: RopeScaling) -> np.ndarray:
            return Rope(model.head_size, model.rope_theta, scaling).slowdowns()

        # Its releases differ only in their factor. The lowest frequency shows the most of that.
        doubled = RopeScaling(kind="llama3", factor=2, original_positions=8192, fast_turns=4)
        with np.errstate(all="ignore"):
            share = 2 * (1 - 1 / factors_of(doubled)[-1])
            factor = 1 / (1 - (1 - 1 / factors.ravel()[-1]) / share)
        factor = round(float(factor), 3) if 1 <= factor < 1e6 else 1
        scaling = dataclasses.replace(doubled, factor=factor)
        expected = factors_of(scaling)
        is_llama3 = factors.shape == expected.shape and np.allclose(expected, factors, 1e-4)
        is_alone = model.rope_scaling.kind == "none"
        require(is_llama3 and is_alone, f"its {ROPE_FACTORS} are not those of Llama 3")
        return dataclasses.replace(model, rope_scaling=scaling)
