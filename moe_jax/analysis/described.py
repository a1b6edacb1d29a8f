"""A model's config and dtypes, found without its weights."""

from typing import NamedTuple

from moe_jax.buckets import is_bucket, local_copy
from moe_jax.checkpoints.adapted_step import merged_dtype
from moe_jax.checkpoints.dtypes import FLOATS, DTypes, held_in, is_low_precision, main_dtype
from moe_jax.checkpoints.hf_config import from_transformers, text_model
from moe_jax.checkpoints.hf_quantized import quantization_of, quantized_roles
from moe_jax.checkpoints.loading import read_config
from moe_jax.checkpoints.quantized_folder import QUANTIZED_KEY, QuantizedConfig
from moe_jax.checkpoints.run_folder import VERSION_KEY, RunFolder
from moe_jax.config import Config, ModelConfig, MoEConfig
from moe_jax.errors import import_extra, require
from moe_jax.gguf_files import names_gguf
from moe_jax.model import model_shapes
from moe_jax.parameters import named_infos
from moe_jax.schema import Fields, flatten
from moe_jax.training.start import model_fields, settle
from moe_jax.trees import named_leaves

_USUAL_LENGTH = 2048


class Described(NamedTuple):
    config: Config
    dtype: str  # Of most of its weights.
    stored: DTypes | None = None  # Of each, if any are quantised.


def _published(source: str, values: Fields) -> tuple[ModelConfig, MoEConfig, str, DTypes | None]:
    if QUANTIZED_KEY in values:
        model, moe, matrices, _ = QuantizedConfig.from_json(values, source)
        formats = {name: own.dtype for name, own in matrices.items()}
        held = held_in(model_shapes(model, moe), None, formats)
        return model, moe, main_dtype(named_leaves(held).values()), formats
    _, model, moe = from_transformers(values)
    values = text_model(values)
    dtype = str(values.get("dtype") or values.get("torch_dtype") or "float32")
    if not (format := quantization_of(values)):
        return model, moe, dtype, None
    roles = quantized_roles(values)
    infos = named_infos(model_shapes(model, moe)).items()
    return (
        model,
        moe,
        format.name,
        {n: format if info.role in roles else dtype for n, info in infos},
    )


def describe(source: str | None, fields: Fields) -> Described:
    """A model with `fields` changed, or that of `fields` alone. No weights are downloaded."""
    if not source:
        needs_files = fields.get("init_from") or fields.get("data.tokenizer", "bytes") != "bytes"
        has_vocab = "model.vocab_size" in fields and not fields.get("init_from")
        if has_vocab or not needs_files:
            config = Config.from_dict(fields)
            return Described(config, config.model.dtype)
        config, _, base, *_ = settle(fields)
        if base and config.finetune.is_lora and base.dtype in FLOATS:
            return Described(config, base.dtype)
        return Described(config, config.model.dtype)
    if names_gguf(source):
        gguf = import_extra("moe_jax.checkpoints.gguf.reading", "hf").Gguf(source, download=False)
        stored = gguf.dtypes(model_shapes(gguf.model, gguf.moe))
        return _with_usual_batch(fields, gguf.model, gguf.moe, gguf.dtype, stored)
    if is_bucket(source):
        source = str(local_copy(source, lambda names: [n for n in names if n == "config.json"]))
    folder, values = read_config(source)
    if VERSION_KEY in values:
        run = RunFolder(folder).read()
        require(not run.changes, f"the config of {source} does not describe its model")
        dtype = merged_dtype(describe(run.base.name, {}).dtype) if run.base else "float32"
        return Described(Config.from_dict(flatten(run.config.to_dict()) | fields), dtype)
    return _with_usual_batch(fields, *_published(source, values))


def _with_usual_batch(
    fields: Fields, model: ModelConfig, moe: MoEConfig, dtype: str, stored: DTypes | None
) -> Described:
    devices = (
        fields.get("mesh.data", 1)
        * fields.get("mesh.expert", 1)
        * fields.get("optimizer.microbatches", 1)
    )
    usual = {
        "model.dtype": "bfloat16" if is_low_precision(dtype) else "float32",
        "moe.estimator": "straight_through",  # Which allows every k, and changes no count.
        "data.batch_size": devices,
        "data.seq_len": min(_USUAL_LENGTH, model.max_positions or _USUAL_LENGTH),
    }
    return Described(Config.from_dict(model_fields(model, moe) | usual | fields), dtype, stored)
