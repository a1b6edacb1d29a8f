"""Loads a model for the engine: whole, or with its experts behind a cache."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from moe_jax.checkpoints.loading import Checkpoint, planned, read_model
from moe_jax.checkpoints.pieces import expert_names
from moe_jax.checkpoints.published import Published
from moe_jax.checkpoints.usage import read_usage
from moe_jax.config import require
from moe_jax.errors import InputError
from moe_jax.inference.expert_cache import ExpertCache
from moe_jax.inference.pools import Layout
from moe_jax.inference.residency import count_slots
from moe_jax.model import Transformer
from moe_jax.parallel.memory import check_fits
from moe_jax.trees import named_leaves, with_leaves
from moe_jax.units import parse_size


class Loaded(NamedTuple):
    model: Transformer  # With a cache, its experts' arrays have no rows.
    cache: ExpertCache | None = None


def load_for_engine(
    checkpoint: Checkpoint, dtype: Any = None, expert_memory: int | str | None = None,
    profile: str | Path | None = None, reserved: np.ndarray | None = None,
) -> Loaded:  # fmt: skip
    """`expert_memory` is the cache's budget, such as "600MB", and `profile` decides its start.
    The experts that are True in `reserved` [L, E] stay in it."""
    if expert_memory is None:
        require(profile is None, "--profile needs --expert_memory")
        return Loaded(read_model(checkpoint, dtype))
    budget, layers = parse_size(str(expert_memory), "--expert_memory"), checkpoint.model.moe_layers
    require(layers, f"{checkpoint.name} is a dense model, so --expert_memory does not apply")
    if not isinstance(checkpoint, Published):
        raise InputError(
            "--expert_memory reads safetensors files; write them with `moe-jax export`"
        )
    require(jax.sharding.get_mesh().size <= 1, "--expert_memory works on one device, not a mesh")

    whole, count = planned(checkpoint, dtype, jax.sharding.get_mesh()), checkpoint.moe.num_experts
    places = checkpoint.locate(whole)
    matrices = [
        expert
        for layer in layers
        for expert in zip(*(places[name] for name in expert_names(layer)), strict=True)
    ]
    stored = {matrix.dtype.name for expert in matrices for matrix in expert}
    require(
        stored == {whole.embedding.dtype.name},
        f"--expert_memory keeps experts as they are stored, in {min(stored)}; leave out --dtype",
    )
    layouts = [Layout.of(expert) for expert in matrices]
    room = max(layout.room for layout in layouts)
    slots = count_slots(budget, room, len(layers), count)
    load = read_usage(profile, layers, count) if profile else np.zeros((len(layers), count))
    load = load if reserved is None else np.where(reserved, np.inf, load)

    shapes = named_leaves(whole)
    emptied = (
        leaf.update(shape=(0, *leaf.shape[1:])) if ".experts." in name else leaf
        for name, leaf in shapes.items()
    )
    like = with_leaves(whole, emptied)
    pool = shapes["embedding"].update(shape=(slots, room), dtype=np.dtype(np.uint8))
    check_fits((like, pool), "for its dense weights and --expert_memory")
    model = checkpoint.read(like, places)
    params = model.moe_layers[layers[0]].experts.params
    return Loaded(model, ExpertCache(layouts, params, slots, load, model.moe.backend))
