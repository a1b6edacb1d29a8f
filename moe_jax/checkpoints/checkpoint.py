"""What every source of a model offers, whether it is a run, a published model or one in memory."""

import abc
import dataclasses
from pathlib import Path

import jax

from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import require
from moe_jax.model import Transformer
from moe_jax.model.changes import require_alike_layers
from moe_jax.quantization.int8 import converted
from moe_jax.schema import Fields
from moe_jax.trees import named_leaves, shapes_of, with_leaves


@dataclasses.dataclass(kw_only=True, eq=False)
class Checkpoint(abc.ABC):
    """A model whose config is known, and whose weights can be read.

    Attributes:
        name: for messages.
        dtype: that most of its weights are stored in.
        folder: if it is on disk.
        files: those that hold the weights.
        tokenizer_folder: if it may have a tokenizer of its own.
        generation: its `generation_config.json`.
        commit: if it is from the hub.
        like: the module that it fills, as shapes. By default, the one that its config builds.
    """

    name: str
    model: ModelConfig
    moe: MoEConfig
    dtype: str
    folder: Path | None = None
    files: list[Path] = dataclasses.field(default_factory=list)
    tokenizer_folder: Path | None = None
    generation: Fields = dataclasses.field(default_factory=dict)
    commit: str | None = None
    like: Transformer | None = None

    @abc.abstractmethod
    def read[Tree](self, like: Tree) -> Tree:
        """The weights, with the dtypes and shardings of `like`: a model, or some leaves by name."""

    def fill_like(self, model: Transformer) -> None:
        """Has it fill a module like this one, whose own config then counts."""
        require_alike_layers(model)
        self.like = shapes_of(model)
        self.model = model.config
        self.moe = model.moe


class InMemory(Checkpoint):
    """A model that is already loaded, where a checkpoint is expected."""

    def __init__(self, model: Transformer) -> None:
        stacks = (layer.experts for layer in model.moe_layers.values())
        require(
            all(own.slots is None and own.params.shape[0] for own in stacks),
            "this model's experts are in a cache or spread over a mesh; give its folder or name",
        )
        dtype = model.embedding.dtype.name
        super().__init__(name="the model in memory", model=model.config, moe=model.moe, dtype=dtype)
        self.fill_like(model)
        self._leaves = named_leaves(model)

    def read[Tree](self, like: Tree) -> Tree:
        leaves = (
            jax.device_put(converted(self._leaves[name], leaf.dtype), leaf.sharding)
            for name, leaf in named_leaves(like).items()
        )
        return with_leaves(like, leaves)
