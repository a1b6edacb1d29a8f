"""Saves any model as a run folder."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp

from moe_jax.checkpoints.hf_config import write_generation_settings
from moe_jax.checkpoints.loading import (
    Source,
    generation_settings,
    open_checkpoint,
    read_model,
    require_floats,
    tokenizer_of,
)
from moe_jax.checkpoints.run_folder import NO_CORPUS, RunFolder, StoredRun
from moe_jax.config import Config, DataConfig
from moe_jax.data.tokenizers import ByteTokenizer, Tokenizer
from moe_jax.files import RUN_LOCK, new_folder
from moe_jax.model import Transformer
from moe_jax.model.changes import changes_from_config
from moe_jax.registry import with_default_arguments
from moe_jax.schema import Fields


def _in_float32(leaf: jax.Array) -> jax.Array:
    return leaf.astype(jnp.float32) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def write_as_run(
    model: Transformer, folder: Path, tokenizer: Tokenizer, generation: Fields
) -> None:
    """Fills an existing folder with weights alone, which `--model` and `init_from` take."""
    run = RunFolder(folder)
    moe = with_default_arguments(model.moe)
    if moe.top_k == 1 and moe.renormalizes and moe.estimator == "gates":
        moe = dataclasses.replace(moe, estimator="straight_through")  # Or it could not be tuned.
    data = DataConfig(
        tokenizer="bytes" if isinstance(tokenizer, ByteTokenizer) else run.tokenizer.name,
        seq_len=min(DataConfig.seq_len, model.config.max_positions or DataConfig.seq_len),
    )
    run.checkpoints.save(1, {"model": jax.tree.map(_in_float32, model)}, keep=1)
    tokenizer.save(run.tokenizer)
    write_generation_settings(folder, generation)
    (folder / RUN_LOCK).touch()
    config = Config(steps=1, model=model.config, moe=moe, data=data)
    run.write(StoredRun(config, NO_CORPUS, changes=changes_from_config(model)))


def save(source: Source, out: str | Path, *, tokenizer: str | None = None) -> None:
    """Writes any model as a run folder, which `load`, `--model` and `init_from` take.

    The folder has the names and arguments of registered parts, and never their code. If you have
    replaced some of the model's modules by hand, it notes which, and `load` then needs `like=`.

    Args:
        source: a model, or its folder or name as for `moe_jax.load`.
        out: a new or empty folder. It appears only once it is whole.
        tokenizer: "bytes", a hub name or a folder. By default, the model's own.
    """
    checkpoint = open_checkpoint(source)
    require_floats(checkpoint, None, "saving")
    own_tokenizer = tokenizer_of(checkpoint, tokenizer, "tokenizer=")
    with new_folder(out) as folder:
        generation = generation_settings(checkpoint, tokenizer)
        write_as_run(read_model(checkpoint), folder, own_tokenizer, generation)
