"""Digests by which files that were made for one model are kept from being used with another."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.pieces import Pieces, as_bytes
from moe_jax.errors import require
from moe_jax.files import read_json
from moe_jax.model import Transformer
from moe_jax.parameters import named_infos

log = logging.getLogger(__name__)

ROUTERS_KEY = "routers"


def routers_digest(model: Transformer) -> str:
    """SHA-256 of the routers. Another `dtype`, an export or tuned experts leave it the same."""
    digest = hashlib.sha256()
    for layer in model.moe_layers.values():
        infos = named_infos(layer.router).values()
        for weight, info in zip(jax.tree.leaves(layer.router), infos, strict=True):
            if not info.training_only:
                digest.update(np.asarray(weight).astype(jnp.bfloat16).tobytes())
    return digest.hexdigest()


def check_made_for(model: Transformer, file: Path, command: str) -> None:
    """Refuses a JSON file of `moe-jax command` that records other routers than the model's."""
    recorded = read_json(file).get(ROUTERS_KEY)
    if recorded is None:
        log.warning("%s does not record its model, so that cannot be checked", file)
    require(
        recorded in (None, routers_digest(model)),
        f"{file} was made for another model; run `moe-jax {command}` on this one",
    )


def served_digest(model: Transformer, shapes: Sequence[tuple[tuple[int, ...], object]]) -> str:
    """SHA-256 of the routers, and of the shapes and dtypes in an expert's file. It is quick."""
    digest = hashlib.sha256()
    for layer in model.moe_layers.values():
        for weight in jax.tree.leaves(layer.router.weight):
            digest.update(np.asarray(weight).tobytes())
    digest.update(repr(shapes).encode())
    return digest.hexdigest()


def weights_digest(checkpoint: Checkpoint) -> str:
    """SHA-256 of all that inference uses, in the checkpoint's dtype. It reads a part at a time."""
    pieces = Pieces(checkpoint)
    digest = hashlib.sha256()
    for name in sorted(pieces.dense_names):
        digest.update(as_bytes(pieces.weights([name])))
    for layer in checkpoint.model.moe_layers:
        for matrices in pieces.experts(layer, range(checkpoint.moe.num_experts)):
            digest.update(as_bytes(matrices))
    return digest.hexdigest()
