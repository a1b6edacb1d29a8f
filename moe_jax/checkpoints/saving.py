"""Saves a model as a run folder, which can hold every model that `train` makes."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp

from moe_jax.checkpoints.run_folder import NO_CORPUS, RunFolder, StoredRun
from moe_jax.config import Config, DataConfig
from moe_jax.data.tokenizers import ByteTokenizer, Tokenizer
from moe_jax.files import RUN_LOCK
from moe_jax.model import Transformer


def write_as_run(
    model: Transformer, folder: Path, tokenizer: Tokenizer, generation: dict[str, object]
) -> None:
    """Fills an existing folder with weights alone, which `--model` and `init_from` take."""
    run = RunFolder(folder)
    moe = model.moe
    if moe.top_k == 1 and moe.renormalizes and moe.estimator == "gates":
        moe = dataclasses.replace(moe, estimator="straight_through")  # Or it could not be tuned.
    data = DataConfig(
        tokenizer="bytes" if isinstance(tokenizer, ByteTokenizer) else run.tokenizer.name,
        seq_len=min(DataConfig.seq_len, model.config.max_positions or DataConfig.seq_len),
    )
    weights = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), model)
    run.checkpoints.save(1, {"model": weights}, keep=1)
    tokenizer.save(run.tokenizer)
    if generation:
        run.generation_file.write_text(json.dumps(generation, indent=2))
    (folder / RUN_LOCK).touch()
    run.write(StoredRun(Config(steps=1, model=model.config, moe=moe, data=data), NO_CORPUS))
