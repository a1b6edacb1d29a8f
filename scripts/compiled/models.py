"""The shapes that are compiled."""

import runpy
from pathlib import Path

from shapes import PUBLISHED

from moe_jax import Config
from moe_jax.checkpoints.hf_config import from_transformers
from moe_jax.schema import flatten
from moe_jax.training.start import model_fields

GRANITE = {
    "model.vocab_size": 49155,
    "model.d_model": 1024,
    "model.num_layers": 24,
    "model.num_heads": 16,
    "model.num_kv_heads": 8,
    "model.tie_embeddings": True,
    "moe.num_experts": 32,
    "moe.top_k": 8,
    "moe.d_expert": 512,
}
QWEN3 = {
    "model.vocab_size": 151936,
    "model.d_model": 2048,
    "model.num_layers": 48,
    "model.num_heads": 32,
    "model.num_kv_heads": 4,
    "model.head_dim": 128,
    "model.qk_norm": "head",
    "model.tie_embeddings": False,
    "moe.num_experts": 128,
    "moe.top_k": 8,
    "moe.d_expert": 768,
}
TRAINING = {
    "model.dtype": "bfloat16",
    "model.remat": True,
    "data.batch_size": 8,
    "data.seq_len": 2048,
}


def config_of(fields, changes=None):
    return Config.from_dict(fields | TRAINING | (changes or {}))


def published_fields(name):
    """Those of a model in `shapes.PUBLISHED`."""
    fields = model_fields(*from_transformers(PUBLISHED[name])[1:])
    return fields | {"moe.estimator": "straight_through"}


def reference_config():
    file = Path(__file__).parents[2] / "experiments" / "reference.py"
    return Config.from_dict(flatten(runpy.run_path(str(file))["get_config"]().to_dict()))
