"""Writes a model as a Hugging Face checkpoint, in the first family that computes the same."""

import collections
import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoints.families import Family
from moe_jax.checkpoints.hf_config import (
    effective_settings,
    from_transformers,
    to_transformers,
    write_generation_settings,
)
from moe_jax.checkpoints.loading import (
    Source,
    find_tokenizer,
    generation_settings,
    open_checkpoint,
    read_model,
    require_floats,
)
from moe_jax.checkpoints.tensors import INDEX_FILE, WEIGHTS_FILE
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.data import Tokenizer
from moe_jax.errors import InputError, RunError, first_line, import_extra
from moe_jax.files import new_folder
from moe_jax.model import Transformer, model_shapes
from moe_jax.model.changes import require_as_configured
from moe_jax.parameters import named_infos
from moe_jax.registry import FAMILIES
from moe_jax.schema import Fields
from moe_jax.trees import named_leaves

log = logging.getLogger(__name__)

_FILE_BYTES = 2 * 10**9


def choose_family(model: ModelConfig, moe: MoEConfig) -> tuple[Family, Fields]:
    """A family and its config.json, which reads back as the same model."""
    families = {name: kind() for name, kind in FAMILIES.entries().items()}
    has_experts = bool(model.moe_layers)
    misfits = {}
    for name in sorted(families, key=lambda name: families[name].has_experts != has_experts):
        stored = families[name].stored_config(moe)
        theirs = to_transformers(name, model, stored)
        wanted = effective_settings(model, stored)
        got = effective_settings(*from_transformers(theirs)[1:])
        misfits[name] = [f"{key}={value}" for key, value in wanted.items() if got.get(key) != value]
        if not misfits[name]:
            return families[name], theirs
    nearest = min(misfits, key=lambda name: len(misfits[name]))
    lacks = misfits[nearest]
    everywhere = [setting for setting in lacks if all(setting in own for own in misfits.values())]
    if everywhere:
        raise InputError(f"no family of transformers can express {', '.join(everywhere)}")
    raise InputError(
        "no family of transformers can express all of this model's settings together; "
        f"the nearest, {nearest}, lacks {', '.join(lacks)}"
    )


def _tensors(model: Transformer, family: Family) -> Iterator[tuple[str, np.ndarray]]:
    ours = named_leaves(model)
    dtype = model.embedding.dtype
    moe = dataclasses.replace(family.stored_config(model.moe), learn_noise=False)
    shapes = model_shapes(model.config, moe)
    infos = named_infos(shapes)
    waiting: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)  # Parts, by tensor.
    for parameter, shape in named_leaves(shapes).items():
        tensor = family.tensors_of(parameter)[0]
        array = np.asarray(ours[parameter]) if parameter in ours else np.zeros(shape.shape, dtype)
        array = family.stored_array(parameter, array, model.moe)
        if infos[parameter].role != "expert":
            array = array.T if tensor.transposed else array
            yield tensor.name, array.astype(dtype, "C", copy=False)
            continue
        part, parts = tensor.part
        waiting[tensor.name][part] = array
        if len(waiting[tensor.name]) < parts:
            continue
        found = waiting.pop(tensor.name)
        stack = array if parts == 1 else np.concatenate([found[i] for i in range(parts)], axis=1)
        if "{expert}" in tensor.name:
            yield from ((tensor.name.format(expert=e), own) for e, own in enumerate(stack))
        else:
            yield tensor.name, stack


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
    model: Transformer, folder: Path, tokenizer: Tokenizer | None, generation: Fields
) -> str:
    """Fills an existing folder. Returns the family's name."""
    family, config = choose_family(model.config, model.moe)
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


def export(
    source: Source,
    out: str | Path,
    *,
    dtype: DTypeLike | None = None,
    step: int | None = None,
    tokenizer: str | None = None,
) -> str:
    """Writes a folder that transformers loads with the same logits. Returns the family's name.

    Args:
        source: a model, or its folder or name as for `moe_jax.load`.
        out: a new or empty folder. It appears only once it is whole.
        dtype: of the weights. By default, the checkpoint's.
        step: which of a run's checkpoints to read. By default, the newest.
        tokenizer: "bytes", a hub name or a folder. By default the checkpoint's own, if it has one.
    """
    with new_folder(out) as folder:
        checkpoint = open_checkpoint(source, step)
        require_floats(checkpoint, dtype, "export")
        if isinstance(source, Transformer):
            require_as_configured(source, "export")
        choose_family(checkpoint.model, checkpoint.moe)  # Before the weights are read.
        own_tokenizer = find_tokenizer(checkpoint, tokenizer)
        if own_tokenizer is None:
            log.info("No tokenizer is written, as none was named and %s has none", checkpoint.name)
        generation = generation_settings(checkpoint, tokenizer)
        return write_model(read_model(checkpoint, dtype), folder, own_tokenizer, generation)
