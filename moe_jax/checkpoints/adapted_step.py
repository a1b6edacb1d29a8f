"""The model in a LoRA run's checkpoint: its base model, with the adapters merged in."""

from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from moe_jax.buckets import is_bucket
from moe_jax.checkpoints.base_model import BaseModel, files_digest
from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.dtypes import FLOATS
from moe_jax.checkpoints.saved_step import SavedStep, by_block
from moe_jax.experts.low_rank import LowRank
from moe_jax.hub import split_revision
from moe_jax.kernels.conversion import converted
from moe_jax.model import Transformer, model_shapes
from moe_jax.parallel.sharding import NO_MESH, placed
from moe_jax.quantization import held_as, is_quantized
from moe_jax.trees import PyTree, named_leaves, shardings_of, with_leaves

_merged = jax.jit(LowRank.added_to, static_argnums=2)


def _in_float32(leaf: PyTree) -> jax.ShapeDtypeStruct:
    if is_quantized(leaf):
        return placed(held_as(leaf, "float32"), NO_MESH)
    return leaf.update(dtype=jnp.float32)


def _whole_beside(leaf: jax.ShapeDtypeStruct, shape: tuple[int, ...]) -> PyTree:
    """An array that is whole on each device which has a part of that leaf."""
    sharding = leaf.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec())
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)


def merged_dtype(base_dtype: str) -> str:
    """Rounding to a quantised base's format would wipe out most of what the adapters add."""
    return base_dtype if base_dtype in FLOATS else "bfloat16"


def as_base(checkpoint: Checkpoint) -> BaseModel:
    """What finds this very model again, from any directory."""
    assert checkpoint.folder
    name = checkpoint.name if is_bucket(checkpoint.name) else str(checkpoint.folder.absolute())
    if checkpoint.commit:
        name = f"{split_revision(checkpoint.name)[0]}@{checkpoint.commit}"
    step = checkpoint.step if isinstance(checkpoint, SavedStep) else None
    return BaseModel(name, step, files_digest(checkpoint))


class AdaptedStep(SavedStep):
    """A LoRA run's model at one step.

    Attributes:
        base: the model that it adapts.
        base_model: how the run names that model.
        adapted: the names of the parameters that have an adapter.
    """

    def __init__(self, path: Path, step: int | None, base: Checkpoint) -> None:
        super().__init__(path, step)
        self.base = base
        stored_run = self.run.read()
        self.base_model = stored_run.base
        self.finetune = stored_run.config.finetune
        self.files += base.files
        self.family_name = base.family_name
        self.dtype = merged_dtype(base.dtype)
        stored = (name.removeprefix("model.") for name in self.run.checkpoints.names(self.step))
        parameters = named_leaves(model_shapes(self.model, self.moe))
        self.adapted = {name.removesuffix(".a") for name in stored} & parameters.keys()

    def fill_like(self, model: Transformer) -> None:
        self.base.fill_like(model)
        Checkpoint.fill_like(self, model)

    def adapters(self, like: dict[str, jax.ShapeDtypeStruct]) -> dict[str, LowRank]:
        """Those of some parameters, which are given as placed shapes."""
        rank = self.finetune.rank
        shapes = {}
        for name, leaf in like.items():
            *stack, rows, columns = leaf.shape
            a = _whole_beside(leaf, (*stack, rank, columns))
            b = _whole_beside(leaf, (*stack, rows, rank))
            shapes[name] = LowRank(a, b, self.finetune.alpha / rank)
        return self._restore(shapes) if shapes else {}

    def read[Tree](self, like: Tree) -> Tree:
        wanted = named_leaves(like)
        floats = {name: _in_float32(leaf) for name, leaf in wanted.items() if name in self.adapted}
        adapters = self.adapters(floats)
        leaves = self.base.read({k: leaf for k, leaf in wanted.items() if k not in floats})
        for names in by_block(floats):  # All of them at once may not fit in float32.
            for name, weight in self.base.read({name: floats[name] for name in names}).items():
                merged = converted(_merged(adapters[name], weight, "float32"), wanted[name].dtype)
                leaves[name] = jax.device_put(merged, shardings_of(wanted[name]))
        return with_leaves(like, (leaves[name] for name in wanted))
