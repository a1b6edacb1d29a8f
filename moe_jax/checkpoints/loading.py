"""`load`: a model from a folder, a GGUF file or the hub."""

import dataclasses
import logging
from pathlib import Path

import jax
from jax.typing import DTypeLike

from moe_jax import hub
from moe_jax.buckets import is_bucket
from moe_jax.checkpoints.adapted_step import AdaptedStep
from moe_jax.checkpoints.base_model import BaseModel, files_digest
from moe_jax.checkpoints.bucket_run import model_copy
from moe_jax.checkpoints.checkpoint import Checkpoint, InMemory
from moe_jax.checkpoints.dtypes import dtype_name, held_in, is_low_precision
from moe_jax.checkpoints.hf_config import read_generation_settings
from moe_jax.checkpoints.published import Published
from moe_jax.checkpoints.quantized_folder import QUANTIZED_KEY, QuantizedFolder
from moe_jax.checkpoints.run_folder import VERSION_KEY, RunFolder
from moe_jax.checkpoints.saved_step import SavedStep
from moe_jax.config import Backend
from moe_jax.data.tokenizers import ByteTokenizer, Tokenizer, load_tokenizer
from moe_jax.errors import InputError, import_extra, require
from moe_jax.files import read_json
from moe_jax.gguf_files import names_gguf
from moe_jax.kernels.backends import check_device, target_platform
from moe_jax.model import Transformer, model_shapes
from moe_jax.model.surgery import with_moe_settings
from moe_jax.parallel.memory import NOTICEABLE_BYTES, bytes_per_device, check_fits
from moe_jax.parallel.sharding import AnyMesh, placed
from moe_jax.quantization import FORMATS
from moe_jax.registry import with_default_arguments
from moe_jax.schema import Fields
from moe_jax.units import size_text

log = logging.getLogger(__name__)

Source = str | Path | Transformer


def read_config(source: str | Path) -> tuple[Path, Fields]:
    """A model's folder and its config.json."""
    folder = hub.find_folder(source)
    require(
        not (folder / "sweep.json").exists(), f"{source} is a sweep; name a run under its cells/"
    )
    if not (folder / "config.json").exists():
        require(
            folder.parent.name != "checkpoints" or not folder.name.isdecimal(),
            f"name the run's folder, {folder.parent.parent}, and choose the step with --step",
        )
        example = min((file.name for file in folder.glob("*.gguf")), default="FILE.gguf")
        raise InputError(
            f"{source} has no config.json, so it is no run folder or Hugging Face model; "
            f"a GGUF model is named by its file, as in {Path(source) / example}"
        )
    return folder, read_json(folder / "config.json")


def open_base(run: RunFolder, base: BaseModel) -> Checkpoint:
    """The model that a LoRA run adapts, if it is still what that run began with."""
    try:
        checkpoint = _opened(base.name, base.step)
    except InputError as error:
        raise InputError(
            f"the LoRA run {run} needs its base model: {error}. "
            f"If that has moved, put its new path as base.name in the run's config.json"
        ) from None
    require(
        files_digest(checkpoint) == base.digest,
        f"{base.name} has changed since the LoRA run {run} began, "
        "so the adapters no longer fit it; put back the weights that it had",
    )
    return checkpoint


def _run_at(folder: Path, step: int | None) -> SavedStep:
    run = RunFolder(folder)
    base = run.read().base
    return AdaptedStep(folder, step, open_base(run, base)) if base else SavedStep(folder, step)


def _opened(source: Source, step: int | None) -> Checkpoint:
    checkpoint: Checkpoint
    if isinstance(source, Transformer):
        checkpoint = InMemory(source)
    elif is_bucket(source):
        checkpoint = _opened(model_copy(str(source), step), step)
        checkpoint.name = str(source)
        return checkpoint
    elif names_gguf(source):
        checkpoint = import_extra("moe_jax.checkpoints.gguf.reading", "hf").Gguf(source)
    else:
        folder, values = read_config(source)
        if VERSION_KEY in values:
            return _run_at(folder, step)
        kind = QuantizedFolder if QUANTIZED_KEY in values else Published
        checkpoint = kind(source, folder, values)
    require(step is None, f"{checkpoint.name} is no run folder, so it has no steps to choose from")
    return checkpoint


def open_checkpoint(
    source: Source,
    step: int | None = None,
    backend: Backend | None = None,
    like: Transformer | None = None,
) -> Checkpoint:
    """Checks a model's config and files, and reads no weights yet. The arguments are `load`'s."""
    checkpoint = _opened(source, step)
    if like is not None:
        checkpoint.fill_like(like)
    elif isinstance(checkpoint, SavedStep) and checkpoint.changes:
        raise InputError(
            f"in {source}, {checkpoint.changes[0]}, which its config does not describe. "
            "Build that model in Python, and read its weights with moe_jax.load(..., like=model)"
        )
    if checkpoint.like is None:
        with_default_arguments(checkpoint.moe)
    # The backend that a run was trained with says nothing about this machine.
    default = "auto" if checkpoint.like is None else checkpoint.moe.backend
    checkpoint.moe = dataclasses.replace(checkpoint.moe, backend=backend or default)
    check_device(checkpoint.moe.backend)
    return checkpoint


def find_tokenizer(checkpoint: Checkpoint, name: str | None = None) -> Tokenizer | None:
    """The tokenizer of that `name`, or else the checkpoint's own if it has one."""
    folder = checkpoint.tokenizer_folder
    vocab_size = checkpoint.model.vocab_size
    # A vocabulary may be padded, but not to twice its size.
    least = vocab_size // 2 if name and vocab_size > 4096 else 0
    if not name and folder and (folder.is_file() or any(folder.glob("tokenizer*"))):
        name = str(folder.absolute())
    elif not name and vocab_size != ByteTokenizer.vocab_size and not checkpoint.reads_bytes:
        return None
    tokenizer = load_tokenizer(name or "bytes")
    require(
        least <= tokenizer.vocab_size <= vocab_size,
        f"the tokenizer has {tokenizer.vocab_size:,} tokens, "
        f"and {checkpoint.name} has {vocab_size:,}",
    )
    return tokenizer


def tokenizer_of(
    checkpoint: Checkpoint, name: str | None = None, option: str = "--tokenizer"
) -> Tokenizer:
    tokenizer = find_tokenizer(checkpoint, name)
    if tokenizer is None:
        raise InputError(f"{checkpoint.name} has no tokenizer; name one with {option}")
    return tokenizer


def generation_settings(checkpoint: Checkpoint, tokenizer: str | None) -> Fields:
    """The checkpoint's own. A model in memory has those of the folder that has its tokenizer."""
    if isinstance(checkpoint, InMemory) and tokenizer:
        return read_generation_settings(Path(tokenizer))
    return checkpoint.generation


def _dtype_name(checkpoint: Checkpoint, dtype: DTypeLike | None) -> str:
    return checkpoint.dtype if dtype is None else dtype_name(dtype)


def require_floats(checkpoint: Checkpoint, dtype: DTypeLike | None, job: str) -> None:
    name = _dtype_name(checkpoint, dtype)
    advice = "load the model with --dtype=bfloat16, or in Python dtype='bfloat16'"
    require(name not in FORMATS, f"{job} needs float weights, not {name}; {advice}")


def planned(
    checkpoint: Checkpoint, dtype: DTypeLike | None, mesh: AnyMesh, over_data: bool = False
) -> Transformer:
    """The model that `load` would give, as shapes with their dtypes and shardings."""
    name = _dtype_name(checkpoint, dtype)
    has_format = name in FORMATS
    require(not has_format or mesh.size <= 1, f"{name} needs one device, or the mesh= of inference")
    trained_so = dtype is None and checkpoint.model.dtype == "bfloat16"
    # A CPU gains little from 16-bit activations, and they change which experts are chosen.
    in_bfloat16 = (is_low_precision(name) or trained_so) and target_platform() != "cpu"
    config = dataclasses.replace(checkpoint.model, dtype="bfloat16" if in_bfloat16 else "float32")
    if checkpoint.like is None:
        shapes = model_shapes(config, checkpoint.moe)
    else:
        shapes = with_moe_settings(checkpoint.like, backend=checkpoint.moe.backend)
        shapes.config = config
    if has_format:
        shapes = held_in(shapes, None if dtype is None else name, checkpoint.dtypes(shapes))
    else:
        shapes = held_in(shapes, name)
    return placed(shapes, mesh, over_data)


def read_model(checkpoint: Checkpoint, dtype: DTypeLike | None = None) -> Transformer:
    like = planned(checkpoint, dtype, jax.sharding.get_mesh())
    check_fits(like, "for its weights", "; --expert_memory reads experts as they are needed")
    if (size := bytes_per_device(like)) > NOTICEABLE_BYTES:
        log.info("Loading %s of weights", size_text(size))
    with jax.set_mesh(None):
        return checkpoint.read(like)


def load(
    source: str | Path,
    dtype: DTypeLike | None = None,
    *,
    step: int | None = None,
    backend: Backend | None = None,
    like: Transformer | None = None,
) -> Transformer:
    """A model, from its folder, a GGUF file or the hub, or from a run, even one still training.

    Under `jax.set_mesh`, each device reads only its own part. Otherwise the first reads all.

    Args:
        source: the folder, the file or the hub name.
        dtype: what to hold the weights in: "float32", "bfloat16", "float16" or, for inference on
            one device, "int8" or "int4". By default they stay as the checkpoint has them. Routers,
            norms and biases are float32, and on CPU so are activations.
        step: which of a run's checkpoints to read. By default, the newest.
        backend: "auto", "cpu", "xla" or "mosaic".
        like: a model of your own making, or just its shapes. The result is a copy of it that has
            the checkpoint's weights. By default, the model is built from the checkpoint's config.
    """
    return read_model(open_checkpoint(source, step, backend, like), dtype)
