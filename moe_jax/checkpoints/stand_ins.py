"""The plan that `moe-jax compress` leaves beside a model: who took each original expert's place."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from moe_jax.config import MoEConfig
from moe_jax.errors import require
from moe_jax.files import read_versioned

PLAN_FILE, PLAN_VERSION = "compression.json", 1
_KEY = "moe_jax_compression_version"


def write_plan(folder: Path, layers: list[int], stand_ins: np.ndarray, **more: Any) -> None:
    """`stand_ins` [L, E] has itself for an expert that was kept, and -1 for one that was pruned."""
    values = {_KEY: PLAN_VERSION, **more, "layers": layers, "stand_ins": stand_ins.tolist()}
    (folder / PLAN_FILE).write_text(json.dumps(values))


def read_stand_ins(path: Path, layers: list[int], moe: MoEConfig) -> np.ndarray:
    file = path / PLAN_FILE if path.is_dir() else path
    values = read_versioned(file, _KEY, PLAN_VERSION, "compress")
    table = np.array(values.get("stand_ins"), object)
    require(
        values.get("layers") == layers
        and table.shape == (len(layers), moe.num_experts)
        and all(entry in range(-1, moe.num_experts) for entry in table.flat),
        f"{file} is not of this model, which has {len(layers)} layers of {moe.num_experts} experts",
    )
    return table.astype(int)
