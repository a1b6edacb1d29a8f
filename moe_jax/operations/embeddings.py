"""The file of tenant embeddings: JSON, with a vector for each tenant's name."""

import json
from pathlib import Path

import numpy as np

from moe_jax.errors import InputError, require
from moe_jax.files import read_versioned, replacing
from moe_jax.model import Transformer
from moe_jax.operations.identity import ROUTERS_KEY, routers_digest

EMBEDDINGS_VERSION = 1
_KEY = "moe_jax_tenants_version"


def write_embeddings(
    path: Path, model: Transformer, model_name: str, embeddings: dict[str, np.ndarray]
) -> None:
    values = {
        _KEY: EMBEDDINGS_VERSION,
        "model": model_name,
        ROUTERS_KEY: routers_digest(model),
        "tenants": {name: vector.tolist() for name, vector in embeddings.items()},
    }
    with replacing(path) as file:
        file.write(json.dumps(values).encode())


def read_embeddings(path: Path, d_model: int) -> dict[str, np.ndarray]:
    values = read_versioned(path, _KEY, EMBEDDINGS_VERSION, "tenants")
    try:
        embeddings = {name: np.array(row, np.float32) for name, row in values["tenants"].items()}
    except KeyError, TypeError, ValueError, AttributeError:
        raise InputError(f"the embeddings in {path} are not lists of numbers") from None
    require(
        all(row.shape == (d_model,) and np.isfinite(row).all() for row in embeddings.values()),
        f"each embedding in {path} must have {d_model} finite numbers, to fit this model",
    )
    return embeddings
