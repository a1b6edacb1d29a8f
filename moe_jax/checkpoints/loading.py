"""`load`: a model from a run folder, a Hugging Face folder or the hub."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from moe_jax.checkpoints import hub
from moe_jax.checkpoints.published import Published
from moe_jax.checkpoints.run_folder import VERSION_KEY, SavedStep
from moe_jax.checkpoints.tensors import read_json
from moe_jax.config import require
from moe_jax.data.tokenizers import ByteTokenizer, Tokenizer, load_tokenizer
from moe_jax.errors import InputError
from moe_jax.model import Transformer, model_shapes
from moe_jax.parallel.memory import check_fits
from moe_jax.parallel.sharding import parameter_shardings
from moe_jax.trees import path_names

Checkpoint = Published | SavedStep
_DTYPES = ("float32", "bfloat16", "float16")


def open_checkpoint(source: str | Path, step: int | None = None) -> Checkpoint:
    """Checks a model's config and files, and reads no weights yet."""
    folder = hub.find_folder(source)
    require(
        (folder / "config.json").exists(),
        f"{source} has no config.json, so it is no run folder or Hugging Face model",
    )
    values = read_json(folder / "config.json")
    if VERSION_KEY in values:
        return SavedStep(folder, step)
    require(step is None, f"{source} is no run folder, so it has no steps to choose from")
    return Published(source, folder, values)


def find_tokenizer(checkpoint: Checkpoint, name: str | None = None) -> Tokenizer | None:
    """The tokenizer of that `name`, or else the checkpoint's own if it has one."""
    folder, vocab = checkpoint.tokenizer_folder, checkpoint.model.vocab_size
    if not name and folder and any(folder.glob("tokenizer*")):
        name = str(folder.absolute())
    elif not name and folder and vocab != ByteTokenizer.vocab_size:
        return None
    tokenizer = load_tokenizer(name or "bytes")
    require(
        tokenizer.vocab_size <= vocab,
        f"the tokenizer has {tokenizer.vocab_size:,} tokens, and {checkpoint.name} only {vocab:,}",
    )
    return tokenizer


def tokenizer_of(
    checkpoint: Checkpoint, name: str | None = None, option: str = "--tokenizer"
) -> Tokenizer:
    tokenizer = find_tokenizer(checkpoint, name)
    if tokenizer is None:
        raise InputError(f"{checkpoint.name} has no tokenizer; name one with {option}")
    return tokenizer


def planned(checkpoint: Checkpoint, dtype: Any, mesh: Mesh, over_data: bool = False) -> Transformer:
    """The model that `load` would give, as shapes with their dtypes and shardings."""
    name = (
        (dtype if isinstance(dtype, str) else np.dtype(dtype).name) if dtype else checkpoint.dtype
    )
    require(name in _DTYPES, f"dtype must be one of {', '.join(_DTYPES)}, got {name!r}")
    # A CPU gains little from narrow activations, and they change which experts are chosen.
    narrow = (
        "bfloat16" in (name, dtype or checkpoint.model.dtype) and jax.default_backend() != "cpu"
    )
    settings = dataclasses.replace(checkpoint.model, dtype="bfloat16" if narrow else "float32")
    shapes = model_shapes(settings, dataclasses.replace(checkpoint.moe, backend="auto"))

    def held_as(path: tuple, leaf: jax.ShapeDtypeStruct, where: Any) -> jax.ShapeDtypeStruct:
        stays = leaf.ndim == 1 or "router" in path_names(path)
        return jax.ShapeDtypeStruct(
            leaf.shape, jnp.dtype(leaf.dtype if stays else name), sharding=where
        )

    device = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    places = (
        jax.tree.map(lambda _: device, shapes)
        if mesh.empty
        else parameter_shardings(shapes, mesh, over_data)
    )
    return jax.tree.map_with_path(held_as, shapes, places)


def read_model(checkpoint: Checkpoint, dtype: Any = None) -> Transformer:
    like = planned(checkpoint, dtype, jax.sharding.get_mesh())
    check_fits(like, "for its weights")
    with jax.set_mesh(None):
        return checkpoint.read(like)


def load(source: str | Path, dtype: Any = None, *, step: int | None = None) -> Transformer:
    """A model, from a run folder (even one still training), a Hugging Face folder or a hub name.

    Under `jax.set_mesh`, each device reads only its own part. Otherwise the first reads all.

    Args:
        source: the folder or name.
        dtype: "float32", "bfloat16" or "float16", to hold the weights in. By default, the
            checkpoint's. Routers, norms and biases are float32, and on CPU so are activations.
        step: which of a run's checkpoints to read. By default, the newest.
    """
    return read_model(open_checkpoint(source, step), dtype)
