"""Writes a model as safetensors or GGUF, in the first family that computes the same."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoints.adapted_step import AdaptedStep
from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.families import Family
from moe_jax.checkpoints.hf_config import (
    write_generation_settings,
)
from moe_jax.checkpoints.loading import (
    Source,
    find_tokenizer,
    generation_settings,
    open_checkpoint,
    read_model,
    require_floats,
    tokenizer_of,
)
from moe_jax.checkpoints.peft_adapter import write_adapter
from moe_jax.checkpoints.stored import choose_family, stored_arrays
from moe_jax.checkpoints.tables import Parameter, as_stored, tensors_in
from moe_jax.checkpoints.tensors import INDEX_FILE, WEIGHTS_FILE
from moe_jax.data import Tokenizer
from moe_jax.errors import InputError, RunError, first_line, import_extra, require
from moe_jax.files import check_new_file, is_gguf, new_folder
from moe_jax.model import Transformer
from moe_jax.model.changes import require_as_configured
from moe_jax.schema import Fields

log = logging.getLogger(__name__)

_FILE_BYTES = 2 * 10**9


def _tensors(model: Transformer, family: Family) -> Iterator[tuple[str, np.ndarray]]:
    table = family.tensor_table(model.config, family.stored_config(model.moe))

    def parameters() -> Iterator[Parameter]:
        for name, info, array in stored_arrays(model, family):
            tensor = tensors_in(table, name)[0]
            dtype = np.dtype(np.float32) if tensor.is_exact else model.embedding.dtype
            yield Parameter(tensor, array, info.role == "expert", dtype)

    return as_stored(parameters())


def _write_weights(tensors: Iterator[tuple[str, np.ndarray]], folder: Path) -> None:
    safetensors = import_extra("safetensors.numpy", "hf")
    files: list[list[str]] = []
    batch: dict[str, np.ndarray] = {}
    total = size = 0

    def flush() -> None:
        try:
            safetensors.save_file(batch, folder / str(len(files)), {"format": "pt"})
        except Exception as error:  # It has one kind for a full disk and all else.
            raise RunError(f"cannot write the weights: {first_line(error)}") from None
        files.append(list(batch))
        batch.clear()

    for name, array in tensors:
        if batch and size + array.nbytes > _FILE_BYTES:
            flush()
            size = 0
        batch[name] = array
        size += array.nbytes
        total += array.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for number, names in enumerate(files):
        name = (
            f"model-{number + 1:05}-of-{len(files):05}.safetensors" if files[1:] else WEIGHTS_FILE
        )
        (folder / str(number)).rename(folder / name).chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(names, name)
    if files[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def write_model(
    model: Transformer,
    folder: Path,
    tokenizer: Tokenizer | None,
    generation: Fields,
    preferred: str | None = None,
) -> str:
    """Fills a folder, in the `preferred` family if that fits. Returns its `model_type`."""
    family, config = choose_family(model.config, model.moe, preferred)
    eos = list(model.config.end_tokens)
    if tokenizer and tokenizer.separator not in eos:
        eos.append(tokenizer.separator)
    config |= dict.fromkeys(("dtype", "torch_dtype"), model.embedding.dtype.name)
    config |= {"bos_token_id": None, "pad_token_id": None}
    config["eos_token_id"] = eos[0] if len(eos) == 1 else eos or None
    _write_weights(_tensors(model, family), folder)
    if tokenizer:
        config |= tokenizer.special_ids
        tokenizer.export(folder)
    # Its EOS tokens override the config's, and a fine-tuning run may have chosen others.
    named = np.ravel(generation.get("eos_token_id", eos)).tolist()
    if set(named) not in (set(eos), set(model.config.end_tokens)):
        generation = generation | {"eos_token_id": config["eos_token_id"]}
    write_generation_settings(folder, generation)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return config["model_type"]


def _opened(source: Source, dtype: DTypeLike | None, step: int | None) -> Checkpoint:
    checkpoint = open_checkpoint(source, step)
    require_floats(checkpoint, dtype, "export")
    if isinstance(source, Transformer):
        require_as_configured(source, "export")
    return checkpoint


def _export_gguf(
    checkpoint: Checkpoint, path: Path, dtype: DTypeLike | None, tokenizer: str | None
) -> str:
    vocabulary = import_extra("moe_jax.checkpoints.gguf.vocabulary", "hf")
    writing = import_extra("moe_jax.checkpoints.gguf.writing", "hf")
    model = checkpoint.model
    family, config = choose_family(model, checkpoint.moe, checkpoint.family_name, for_gguf=True)
    own_tokenizer = tokenizer_of(checkpoint, tokenizer)
    metadata = vocabulary.vocabulary_metadata(own_tokenizer, model.vocab_size, model.end_tokens)
    path.parent.mkdir(parents=True, exist_ok=True)
    writing.write_gguf(read_model(checkpoint, dtype), family, metadata, path)
    return config["model_type"]


def _export_adapter(run: Checkpoint, folder: Path) -> str:
    if not isinstance(run, AdaptedStep):
        raise InputError(f"{run.name} is no LoRA run, so it has no adapter")
    write_adapter(run, folder)
    tokenizer_of(run).export(folder)
    return str(run.family_name)


def export(
    source: Source,
    out: str | Path,
    *,
    dtype: DTypeLike | None = None,
    step: int | None = None,
    tokenizer: str | None = None,
    adapter: bool = False,
) -> str:
    """Writes a folder for transformers, or a GGUF file for llama.cpp. Returns its `model_type`.

    Args:
        source: a model, or its folder or name as for `moe_jax.load`.
        out: a new or empty folder, or a new file that ends in `.gguf`. It appears once it is whole.
        dtype: of the weights. By default, the checkpoint's.
        step: which of a run's checkpoints to read. By default, the newest.
        tokenizer: "bytes", a hub name or a folder. By default the checkpoint's own, if it has one.
        adapter: write a LoRA run's adapters alone, for PEFT. By default they are merged in.
    """
    if adapter:
        require(
            not (is_gguf(out) or dtype or tokenizer),
            "an adapter is a folder in float32, with the run's own tokenizer",
        )
        with new_folder(out) as folder:
            return _export_adapter(open_checkpoint(source, step), folder)
    if is_gguf(out):
        path = check_new_file(out)
        return _export_gguf(_opened(source, dtype, step), path, dtype, tokenizer)
    with new_folder(out) as folder:
        checkpoint = _opened(source, dtype, step)
        choose_family(checkpoint.model, checkpoint.moe)  # Before the weights are read.
        own_tokenizer = find_tokenizer(checkpoint, tokenizer)
        if own_tokenizer is None:
            log.info("No tokenizer is written, as none was named and %s has none", checkpoint.name)
        generation = generation_settings(checkpoint, tokenizer)
        model = read_model(checkpoint, dtype)
        return write_model(model, folder, own_tokenizer, generation, checkpoint.family_name)
