"""What every source of a model offers, whether it is a run, a published model or one in memory."""

import abc
import dataclasses
from pathlib import Path

import jax

from moe_jax.checkpoints.dtypes import DTypes, main_dtype
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import require
from moe_jax.kernels.conversion import converted
from moe_jax.model import Transformer
from moe_jax.model.changes import require_alike_layers
from moe_jax.quantization import is_quantized
from moe_jax.schema import Fields
from moe_jax.trees import named_leaves, shapes_of, shardings_of, with_leaves


@dataclasses.dataclass(kw_only=True, eq=False)
class Checkpoint(abc.ABC):
    """A model whose config is known, and whose weights can be read.

    Attributes:
        name: for messages.
        dtype: that most of its weights are stored in. If any are quantised, their format's name.
        folder: if it is on disk. For a GGUF file, this is the file.
        files: those that hold the weights.
        tokenizer_folder: if it may have a tokenizer of its own. For a GGUF file, this is the file.
        reads_bytes: whether it was trained on bytes, and so needs no tokenizer.
        generation: its `generation_config.json`.
        commit: if it is from the hub.
        family_name: if it is a Hugging Face checkpoint.
        like: the module that it fills, as shapes. By default, the one that its config builds.
    """

    name: str
    model: ModelConfig
    moe: MoEConfig
    dtype: str
    folder: Path | None = None
    files: list[Path] = dataclasses.field(default_factory=list)
    tokenizer_folder: Path | None = None
    reads_bytes: bool = False
    generation: Fields = dataclasses.field(default_factory=dict)
    commit: str | None = None
    family_name: str | None = None
    like: Transformer | None = None

    @abc.abstractmethod
    def read[Tree](self, like: Tree) -> Tree:
        """The weights, with the dtypes and shardings of `like`: a model, or some leaves by name."""

    def dtypes(self, shapes: Transformer) -> DTypes:
        """What each parameter of the model with those shapes is stored in."""
        return dict.fromkeys(named_leaves(shapes), self.dtype)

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
        self._leaves = named_leaves(model)
        quantised = list(filter(is_quantized, self._leaves.values()))
        dtype = main_dtype(quantised or [model.embedding])
        super().__init__(name="the model in memory", model=model.config, moe=model.moe, dtype=dtype)
        self.fill_like(model)

    def dtypes(self, shapes: Transformer) -> DTypes:
        return {name: leaf.dtype for name, leaf in self._leaves.items()}

    def read[Tree](self, like: Tree) -> Tree:
        leaves = (
            jax.device_put(converted(self._leaves[name], leaf.dtype), shardings_of(leaf))
            for name, leaf in named_leaves(like).items()
        )
        return with_leaves(like, leaves)
