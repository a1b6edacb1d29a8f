"""The usage profile: how often each expert was chosen, for planning which stay in memory."""

import json
from pathlib import Path

import numpy as np

from moe_jax.errors import InputError, require
from moe_jax.files import read_versioned

USAGE_FILE = "usage.json"
USAGE_VERSION = 1
_KEY = "moe_jax_usage_version"


def write_usage(folder: Path, model: str, layers: list[int], load: np.ndarray) -> None:
    values = {_KEY: USAGE_VERSION, "model": model, "layers": layers, "load": load.tolist()}
    (folder / USAGE_FILE).write_text(json.dumps(values))


def read_usage(path: str | Path, layers: list[int], num_experts: int) -> np.ndarray:
    """The load [L, E] in a profile's folder or its usage.json, which must fit the model."""
    file = Path(path).expanduser()
    file = file / USAGE_FILE if file.is_dir() else file
    require(file.exists(), f"there is no {file}; --profile takes a folder from `moe-jax profile`")
    values = read_versioned(file, _KEY, USAGE_VERSION, "profile")
    try:
        load = np.array(values["load"], float)
    except KeyError, TypeError, ValueError:
        raise InputError(f"the load in {path} is not a table of numbers") from None
    require(
        values.get("layers") == layers and load.shape == (len(layers), num_experts),
        f"{path} is of another model: this one has {len(layers)} layers of {num_experts} experts",
    )
    return load
