"""Writes a model as a Hugging Face checkpoint, in the first family that computes the same."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moe_jax.checkpoints.families import FAMILIES, Family, tensor_names
from moe_jax.checkpoints.hf_config import (
    GENERATION_FILE,
    effective_settings,
    from_transformers,
    read_generation_settings,
    to_transformers,
)
from moe_jax.checkpoints.loading import (
    Checkpoint,
    InMemory,
    Source,
    find_tokenizer,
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
from moe_jax.trees import named_leaves

log = logging.getLogger(__name__)

_FILE_BYTES = 2 * 10**9
_EMPTY_SHARED_WIDTH = 16


def _as_in(family: Family, moe: MoEConfig) -> MoEConfig:
    """Qwen2-MoE always has a gated shared expert, which can stand for an ungated one or none."""
    if "moe.gate_shared" not in family.fixed:
        return moe
    width = moe.shared_width or _EMPTY_SHARED_WIDTH
    return dataclasses.replace(moe, num_shared_experts=1, d_shared=width, gate_shared=True)


def choose_family(model: ModelConfig, moe: MoEConfig) -> tuple[Family, dict[str, Any]]:
    """A family and its config.json, which reads back as the same model."""
    misfits = {}
    is_dense = not model.moe_layers
    for name, family in sorted(
        FAMILIES.items(), key=lambda item: bool(item[1].layouts) == is_dense
    ):
        theirs = to_transformers(name, model, _as_in(family, moe))
        wanted = effective_settings(model, _as_in(family, moe))
        got = effective_settings(*from_transformers(theirs)[1:])
        misfits[name] = [f"{key}={value}" for key, value in wanted.items() if got.get(key) != value]
        if not misfits[name]:
            return family, theirs
    nearest = min(misfits, key=lambda name: len(misfits[name]))
    lacks = misfits[nearest]
    everywhere = [
        setting for setting in lacks if all(setting in other for other in misfits.values())
    ]
    if everywhere:
        raise InputError(f"no family of transformers can express {', '.join(everywhere)}")
    raise InputError(
        "no family of transformers can express all of this model's settings together; "
        f"the nearest, {nearest}, lacks {', '.join(lacks)}"
    )


def _tensors(model: Transformer, family: Family) -> Iterator[tuple[str, np.ndarray]]:
    ours, dtype = named_leaves(model), model.embedding.dtype
    moe = dataclasses.replace(_as_in(family, model.moe), learn_noise=False)

    def values(name: str) -> np.ndarray:
        return np.asarray(ours[name]) if name in ours else np.zeros(shapes[name].shape, dtype)

    shapes = named_leaves(model_shapes(model.config, moe))
    for parameter in shapes:
        name, array = tensor_names(family, parameter)[0], values(parameter)
        if parameter.endswith("shared.down") and not model.moe.gate_shared:
            array = array + array  # A gate of zeros lets half through.
        if "{}" in name:
            yield from ((name.format(expert), matrix) for expert, matrix in enumerate(array))
        elif parameter.endswith("experts.gate"):
            yield name, np.concatenate([array, values(parameter.replace(".gate", ".up"))], axis=1)
        elif not parameter.endswith("experts.up"):
            yield (
                name,
                (array.T if ".router." in parameter else array).astype(dtype, "C", copy=False),
            )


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
        batch[name], size, total = array, size + array.nbytes, total + array.nbytes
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
    model: Transformer, folder: Path, tokenizer: Tokenizer | None, generation: dict[str, Any]
) -> str:
    """Fills an existing folder. Returns the family's name."""
    family, config = choose_family(model.config, model.moe)
    ends = list(
        dict.fromkeys([*model.config.end_tokens, *([tokenizer.separator] if tokenizer else [])])
    )
    config |= dict.fromkeys(("dtype", "torch_dtype"), model.embedding.dtype.name)
    config |= {"eos_token_id": ends if ends[1:] else ends[0] if ends else None}
    config |= {"bos_token_id": None, "pad_token_id": None} | (
        tokenizer.special_ids if tokenizer else {}
    )
    _write_weights(_tensors(model, family), folder)
    if tokenizer:
        tokenizer.export(folder)
    if generation:
        # Its EOS tokens override the config's, and a fine-tuning run may have chosen others.
        named = np.ravel(generation.get("eos_token_id", ends)).tolist()
        if set(named) not in (set(ends), set(model.config.end_tokens)):
            generation = generation | {"eos_token_id": config["eos_token_id"]}
        (folder / GENERATION_FILE).write_text(json.dumps(generation, indent=2))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return config["model_type"]


def generation_settings(checkpoint: Checkpoint, tokenizer: str | None) -> dict[str, Any]:
    """The checkpoint's own. A model in memory has those of the folder that has its tokenizer."""
    if isinstance(checkpoint, InMemory) and tokenizer:
        return read_generation_settings(Path(tokenizer))
    return checkpoint.generation


def export(
    source: Source, out: str | Path, *, dtype: Any = None,
    step: int | None = None, tokenizer: str | None = None,
) -> str:  # fmt: skip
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
        choose_family(checkpoint.model, checkpoint.moe)  # Before the weights are read.
        words = find_tokenizer(checkpoint, tokenizer)
        if words is None:
            log.info("No tokenizer is written, as none was named and %s has none", checkpoint.name)
        generation = generation_settings(checkpoint, tokenizer)
        return write_model(read_model(checkpoint, dtype), folder, words, generation)
