"""The model in one of a run's checkpoints."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.hf_config import read_generation_settings
from moe_jax.checkpoints.run_folder import RunFolder
from moe_jax.errors import InputError, require
from moe_jax.kernels.conversion import converted
from moe_jax.model import Transformer
from moe_jax.model.changes import changes_from_config
from moe_jax.parallel.sharding import NO_MESH, placed
from moe_jax.quantization import held_as, is_quantized
from moe_jax.trees import named_leaves, shardings_of, with_leaves


def by_block(names: Iterable[str]) -> Iterator[Iterable[str]]:
    """Parameters' names, in groups that are each of one block."""
    return (own for _, own in itertools.groupby(names, lambda name: name.split(".")[:2]))


class SavedStep(Checkpoint):
    """A run's model at one step.

    Attributes:
        changes: in what the model that was saved differs from the one that its config builds.
    """

    def __init__(self, path: Path, step: int | None) -> None:
        self.run = RunFolder(path)
        stored = self.run.read()
        steps = self.run.checkpoints.steps()
        if not steps or step not in (None, *steps):
            which = "yet" if step is None else f"of step {step!r}; it has {steps}"
            raise InputError(f"{path} has no checkpoint {which}")
        self.step = step or steps[-1]
        self.changes = stored.changes
        reads_bytes = stored.config.data.tokenizer == "bytes"
        super().__init__(
            name=str(path),
            model=stored.config.model,
            moe=stored.config.moe,
            dtype="float32",
            folder=path,
            files=sorted((self.run.checkpoints.folder / str(self.step)).glob("model.*/*")),
            tokenizer_folder=None if reads_bytes else self.run.tokenizer,
            reads_bytes=reads_bytes,
            generation=read_generation_settings(path),
        )

    def fill_like(self, model: Transformer) -> None:
        if lacking := set(self.changes) - set(changes_from_config(model)):
            raise InputError(f"in {self.name}, {min(lacking)}, but not in the model that was given")
        stored = self.run.checkpoints.names(self.step)
        unused = {name for name in stored if name.startswith("model.")}
        unused -= named_leaves({"model": model}).keys()
        require(not unused, f"the model has no place for {min(unused, default='')} of {self.name}")
        super().fill_like(model)

    def read[Tree](self, like: Tree) -> Tree:
        wanted = named_leaves(like)
        if not any(map(is_quantized, wanted.values())):
            return self._restore(like)
        # Floats that are to be quantised are read a block at a time, as all of them may not fit.
        leaves = []
        for names in by_block(wanted):
            shapes = {name: held_as(wanted[name], "float32") for name in names}
            floats = self._restore(placed(shapes, NO_MESH))
            leaves += [
                jax.device_put(converted(floats[name], leaf.dtype), shardings_of(leaf))
                for name, leaf in wanted.items()
                if name in floats
            ]
        return with_leaves(like, leaves)

    def _restore[Tree](self, like: Tree) -> Tree:
        return self.run.checkpoints.restore(self.step, {"model": like})["model"]
