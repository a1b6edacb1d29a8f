"""How large a model is. All of this goes by shapes, so a model from `nnx.eval_shape` will do."""

from typing import NamedTuple

from flax import nnx

from moe_jax.model.transformer import Transformer
from moe_jax.parameters import ParamInfo, named_infos
from moe_jax.trees import count_bytes, named_leaves


class ParameterCounts(NamedTuple):
    total: int
    active: int  # Used for one token: its k experts and all else, embeddings included.


def _sizes(model: Transformer) -> list[tuple[ParamInfo, int]]:
    params = nnx.state(model, nnx.Param)
    infos = named_infos(params)
    return [(infos[name], leaf.size) for name, leaf in named_leaves(params).items()]


def _active_size(model: Transformer, info: ParamInfo, size: int) -> int:
    return size * model.moe.top_k // model.moe.num_experts if info.role == "expert" else size


def count_parameters(model: Transformer) -> ParameterCounts:
    sizes = _sizes(model)
    active = sum(_active_size(model, info, size) for info, size in sizes)
    return ParameterCounts(sum(size for _, size in sizes), active)


def flops_per_token(model: Transformer, seq_len: int) -> int:
    """FLOPs of a forward pass's products, on average over a sequence. A multiply-add is 2."""
    multiplied = sum(
        _active_size(model, info, size)
        for info, size in _sizes(model)
        if info.is_matrix and (info.role != "embedding" or model.head is None)
    )
    return round(2 * multiplied + sum(block.mixer.mixing_flops(seq_len) for block in model.blocks))


def expert_bytes(model: Transformer) -> int:
    """Bytes of the largest routed expert, or 0 for a dense model."""
    stacks = (count_bytes(layer.experts.params) for layer in model.moe_layers.values())
    return max(stacks, default=0) // model.moe.num_experts


class StateValues(NamedTuple):
    """How many values all layers keep for a sequence in inference."""

    per_token: int  # In the layers without a window.
    per_token_in_window: int
    window: int | None  # The longest of any layer.
    per_sequence: int  # Of recurrent states, which are float32.

    def paged(self, length: int) -> int:
        """For a sequence of so many tokens."""
        return length * self.per_token + min(length, self.window or 0) * self.per_token_in_window


def state_values(model: Transformer) -> StateValues:
    specs = [block.mixer.state_spec for block in model.blocks]
    return StateValues(
        sum(spec.values_per_token for spec in specs if not spec.window),
        sum(spec.values_per_token for spec in specs if spec.window),
        max((spec.window for spec in specs if spec.window), default=None),
        sum(spec.values_per_sequence for spec in specs),
    )
