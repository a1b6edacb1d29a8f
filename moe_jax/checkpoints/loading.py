"""`load`: a model from a run folder, a Hugging Face folder or the hub."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from moe_jax import hub
from moe_jax.checkpoints.published import Published
from moe_jax.checkpoints.run_folder import VERSION_KEY, SavedStep
from moe_jax.data.tokenizers import ByteTokenizer, Tokenizer, load_tokenizer
from moe_jax.errors import InputError, require
from moe_jax.files import read_json
from moe_jax.int8 import converted, held_as
from moe_jax.model import Transformer, model_shapes
from moe_jax.model.surgery import require_stock
from moe_jax.parallel.memory import NOTICEABLE_BYTES, bytes_per_device, check_fits
from moe_jax.parallel.sharding import placed
from moe_jax.trees import path_names, with_leaves
from moe_jax.units import size_text

log = logging.getLogger(__name__)

_DTYPES = ("float32", "bfloat16", "float16", "int8")
NARROW_DTYPES = ("bfloat16", "int8")  # Off the CPU, these weights meet bfloat16 activations.


class InMemory:
    """A model that is already loaded, where a checkpoint is expected."""

    name = tokenizer_name = "the model in memory"
    tokenizer_folder = None
    commit = None

    def __init__(self, model: Transformer) -> None:
        require_stock(model)
        self.generation: dict[str, Any] = {}
        self._loaded, self.model, self.moe = model, model.config, model.moe
        self.dtype = model.embedding.dtype.name

    def read(self, like: Transformer) -> Transformer:
        pairs = zip(jax.tree.leaves(self._loaded), jax.tree.leaves(like), strict=True)
        return with_leaves(
            like, (jax.device_put(converted(a, b.dtype), b.sharding) for a, b in pairs)
        )


Checkpoint = Published | SavedStep | InMemory
Source = str | Path | Transformer


def read_config(source: str | Path) -> tuple[Path, dict[str, Any]]:
    """A model's folder and its config.json."""
    folder = hub.find_folder(source)
    require(
        not (folder / "sweep.json").exists(), f"{source} is a sweep; name a run under its cells/"
    )
    require(
        folder.parent.name != "checkpoints"
        or not folder.name.isdecimal()
        or (folder / "config.json").exists(),
        f"name the run's folder, {folder.parent.parent}, and choose the step with --step or step=",
    )
    require(
        (folder / "config.json").exists(),
        f"{source} has no config.json, so it is no run folder or Hugging Face model",
    )
    return folder, read_json(folder / "config.json")


def open_checkpoint(source: Source, step: int | None = None) -> Checkpoint:
    """Checks a model's config and files, and reads no weights yet."""
    checkpoint: Checkpoint
    if isinstance(source, Transformer):
        checkpoint = InMemory(source)
    else:
        folder, values = read_config(source)
        if VERSION_KEY in values:
            return SavedStep(folder, step)
        checkpoint = Published(source, folder, values)
    require(step is None, f"{checkpoint.name} is no run folder, so it has no steps to choose from")
    return checkpoint


def find_tokenizer(checkpoint: Checkpoint, name: str | None = None) -> Tokenizer | None:
    """The tokenizer of that `name`, or else the checkpoint's own if it has one."""
    folder, vocab = checkpoint.tokenizer_folder, checkpoint.model.vocab_size
    is_run_on_bytes = isinstance(checkpoint, SavedStep) and folder is None
    least = (
        vocab // 2 if name and vocab > 4096 else 0
    )  # A vocabulary may be padded, but not so far.
    if not name and folder and any(folder.glob("tokenizer*")):
        name = str(folder.absolute())
    elif not name and vocab != ByteTokenizer.vocab_size and not is_run_on_bytes:
        return None
    tokenizer = load_tokenizer(name or "bytes")
    require(
        least <= tokenizer.vocab_size <= vocab,
        f"the tokenizer has {tokenizer.vocab_size:,} tokens, and {checkpoint.name} has {vocab:,}",
    )
    return tokenizer


def tokenizer_of(
    checkpoint: Checkpoint, name: str | None = None, option: str = "--tokenizer"
) -> Tokenizer:
    tokenizer = find_tokenizer(checkpoint, name)
    if tokenizer is None:
        raise InputError(f"{checkpoint.name} has no tokenizer; name one with {option}")
    return tokenizer


def held_in(shapes: Transformer, dtype: str, mesh: Any) -> Transformer:
    """The shapes of a model whose weights are in `dtype`, but for routers, norms and biases."""
    require(dtype in _DTYPES, f"dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}")
    require(dtype != "int8" or mesh.size <= 1, "int8 works on one device, not a mesh")

    def held(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        stays = leaf.ndim == 1 or "router" in path_names(path)
        return held_as(leaf, leaf.dtype if stays else dtype)

    return jax.tree.map_with_path(held, shapes)


def _dtype_name(checkpoint: Checkpoint, dtype: Any) -> str:
    return (
        (dtype if isinstance(dtype, str) else np.dtype(dtype).name) if dtype else checkpoint.dtype
    )


def require_floats(checkpoint: Checkpoint, dtype: Any, job: str) -> None:
    require(
        _dtype_name(checkpoint, dtype) != "int8",
        f"{job} needs float weights; choose int8 where the model is run",
    )


def planned(checkpoint: Checkpoint, dtype: Any, mesh: Mesh, over_data: bool = False) -> Transformer:
    """The model that `load` would give, as shapes with their dtypes and shardings."""
    name = _dtype_name(checkpoint, dtype)
    # A CPU gains little from narrow activations, and they change which experts are chosen.
    narrow = name in NARROW_DTYPES or (not dtype and checkpoint.model.dtype == "bfloat16")
    narrow &= jax.default_backend() != "cpu"
    settings = dataclasses.replace(checkpoint.model, dtype="bfloat16" if narrow else "float32")
    shapes = model_shapes(settings, dataclasses.replace(checkpoint.moe, backend="auto"))

    return placed(held_in(shapes, name, mesh), mesh, over_data)


def read_model(checkpoint: Checkpoint, dtype: Any = None) -> Transformer:
    like = planned(checkpoint, dtype, jax.sharding.get_mesh())
    check_fits(like, "for its weights", "; --expert_memory reads experts as they are needed")
    if (size := bytes_per_device(like)) > NOTICEABLE_BYTES:
        log.info("Loading %s of weights", size_text(size))
    with jax.set_mesh(None):
        return checkpoint.read(like)


def load(source: str | Path, dtype: Any = None, *, step: int | None = None) -> Transformer:
    """A model, from a run folder (even one still training), a Hugging Face folder or a hub name.

    Under `jax.set_mesh`, each device reads only its own part. Otherwise the first reads all.

    Args:
        source: the folder or name.
        dtype: "float32", "bfloat16", "float16" or, for inference on one device, "int8", to hold
            the weights in. By default, the checkpoint's. Routers, norms and biases are float32,
            and on CPU so are activations.
        step: which of a run's checkpoints to read. By default, the newest.
    """
    return read_model(open_checkpoint(source, step), dtype)
