"""Loads a model for the engine: whole, or with its experts behind a cache."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.loading import read_model
from moe_jax.checkpoints.pieces import Pieces
from moe_jax.errors import require
from moe_jax.model import Transformer
from moe_jax.offload.cache import ExpertCache
from moe_jax.offload.expert_files import ExpertFiles
from moe_jax.offload.pools import Layout
from moe_jax.offload.residency import count_slots
from moe_jax.offload.usage import read_usage
from moe_jax.parallel.memory import check_fits
from moe_jax.trees import with_leaves
from moe_jax.units import parse_size


class Loaded(NamedTuple):
    model: Transformer  # With a cache, its experts' arrays have no rows.
    cache: ExpertCache | None = None


def load_for_engine(
    checkpoint: Checkpoint,
    dtype: DTypeLike | None = None,
    expert_memory: int | str | None = None,
    profile: str | Path | None = None,
    reserved: np.ndarray | None = None,
) -> Loaded:
    """`expert_memory` is the cache's budget, such as "600MB", and `profile` decides its start.
    The experts that are True in `reserved` [L, E] stay in it."""
    if expert_memory is None:
        require(profile is None, "--profile needs --expert_memory")
        return Loaded(read_model(checkpoint, dtype))
    budget = parse_size(str(expert_memory), "--expert_memory")
    layers = checkpoint.model.moe_layers
    require(layers, f"{checkpoint.name} is a dense model, so --expert_memory does not apply")
    require(checkpoint.folder, "expert_memory needs a model's folder or name")
    require(jax.sharding.get_mesh().size <= 1, "--expert_memory works on one device, not a mesh")

    pieces = Pieces(checkpoint, dtype)
    count = checkpoint.moe.num_experts
    load = read_usage(profile, layers, count) if profile else np.zeros((len(layers), count))
    load = load if reserved is None else np.where(reserved, np.inf, load)
    files = ExpertFiles(pieces)
    room = max(Layout.of(matrices).room for matrices in files.places)
    slots = count_slots(budget, room, len(layers), count)

    dense = {
        name: leaf for name, leaf in pieces.shapes.items() if pieces.infos[name].role != "expert"
    }
    pool = dense["embedding"].update(shape=(slots, room), dtype=np.dtype(np.uint8))
    check_fits((dense, pool), "for its dense weights and --expert_memory")
    files.fill()
    weights = pieces.weights(dense)
    leaves = (
        weights[name] if name in dense else jax.device_put(np.empty((0, *w.shape[1:]), w.dtype))
        for name, w in pieces.shapes.items()
    )
    model = with_leaves(pieces.model, leaves)
    params = model.moe_layers[layers[0]].experts.params
    return Loaded(model, ExpertCache(files, params, slots, load, model.moe.backend))
