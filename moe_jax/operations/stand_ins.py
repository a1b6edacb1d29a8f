"""The plan that `moe-jax compress` leaves beside a model: who took each original expert's place."""

import json
from pathlib import Path

import numpy as np

from moe_jax.errors import require
from moe_jax.files import read_versioned
from moe_jax.model import Transformer
from moe_jax.operations.identity import ROUTERS_KEY, check_made_for, routers_digest

PLAN_FILE = "compression.json"
PLAN_VERSION = 1
_KEY = "moe_jax_compression_version"


def write_plan(folder: Path, original: Transformer, stand_ins: np.ndarray, **more: object) -> None:
    """`stand_ins` [L, E] has itself for an expert that was kept, and -1 for one that was pruned."""
    values = {
        _KEY: PLAN_VERSION,
        **more,
        ROUTERS_KEY: routers_digest(original),
        "layers": list(original.moe_layers),
        "stand_ins": stand_ins.tolist(),
    }
    (folder / PLAN_FILE).write_text(json.dumps(values))


def read_stand_ins(path: Path, model: Transformer) -> np.ndarray:
    layers = list(model.moe_layers)
    moe = model.moe
    file = path / PLAN_FILE if path.is_dir() else path
    values = read_versioned(file, _KEY, PLAN_VERSION, "compress")
    table = np.array(values.get("stand_ins"), object)
    require(
        values.get("layers") == layers
        and table.shape == (len(layers), moe.num_experts)
        and all(entry in range(-1, moe.num_experts) for entry in table.flat),
        f"{file} is not of this model, which has {len(layers)} layers of {moe.num_experts} experts",
    )
    check_made_for(model, file, "compress")
    return table.astype(int)
