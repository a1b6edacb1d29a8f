"""Loads a model for the engine: whole or with its experts behind a cache, on a device or a mesh."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.loading import read_model
from moe_jax.checkpoints.pieces import Pieces
from moe_jax.errors import require
from moe_jax.experts import ExpertParams
from moe_jax.kernels.backends import target_platform
from moe_jax.model import Transformer
from moe_jax.offload.budget import Demand, least_budget, memory_for, room_for_experts, working_bytes
from moe_jax.offload.cache import ExpertCache, slot_bytes
from moe_jax.offload.expert_files import ExpertFiles
from moe_jax.offload.residency import count_slots
from moe_jax.offload.slots import spread_stacks
from moe_jax.offload.usage import read_usage
from moe_jax.parallel.memory import NOTICEABLE_BYTES, bytes_per_device, check_fits, free_bytes
from moe_jax.parallel.mesh import MeshOption, devices_of, inference_mesh
from moe_jax.parallel.placement import place_layers, slots_of
from moe_jax.parallel.sharding import AnyMesh, as_used
from moe_jax.parameters import named_infos
from moe_jax.trees import count_bytes, named_leaves, with_leaves
from moe_jax.units import parse_size, size_text

log = logging.getLogger(__name__)

_READERS = 4

_Shapes = dict[str, jax.ShapeDtypeStruct]


class Loaded(NamedTuple):
    model: Transformer  # With a cache, its experts' arrays have no rows.
    cache: ExpertCache | None = None


def _engine_dtype(checkpoint: Checkpoint, dtype: DTypeLike | None) -> DTypeLike | None:
    """A run saves float32 weights. If it computes in bfloat16, each step would convert them all."""
    computes_in_bfloat16 = checkpoint.model.dtype == "bfloat16" and target_platform() != "cpu"
    if dtype is None and checkpoint.dtype == "float32" and computes_in_bfloat16:
        return "bfloat16"
    return dtype


def dense_shapes(model: Transformer, mesh: AnyMesh | None) -> _Shapes:
    """Of all but the routed experts, as inference places them."""
    infos = named_infos(model)
    shapes = named_leaves(model if mesh is None else as_used(model, mesh))
    return {name: leaf for name, leaf in shapes.items() if infos[name].role != "expert"}


def _without_experts(pieces: Pieces, dense: _Shapes, mesh: Mesh | None) -> Transformer:
    weights = pieces.checkpoint.read(dense)
    place = mesh and NamedSharding(mesh, PartitionSpec())
    for name, stack in pieces.shapes.items():
        if name not in dense:
            empty = jax.tree.map(lambda own: np.empty((0, *own.shape[1:]), own.dtype), stack)
            weights[name] = jax.device_put(empty, place)
    return with_leaves(pieces.model, (weights[name] for name in pieces.shapes))


def _read_stacks(pieces: Pieces, layer: int, holds: np.ndarray, mesh: Mesh) -> ExpertParams:
    """A layer's experts in their slots [devices, slots]. An empty slot gets expert 0."""
    experts = pieces.experts(layer, np.maximum(holds, 0).ravel().tolist())
    parts = []
    for device in mesh.devices.flat:
        own = (next(experts) for _ in range(holds.shape[1]))
        parts.append(jax.device_put(jax.tree.map(lambda *rows: np.stack(rows), *own), device))
    return spread_stacks(parts, mesh)


def _spread_over(mesh: Mesh, pieces: Pieces, load: np.ndarray | None) -> Transformer:
    layers = pieces.checkpoint.model.moe_layers
    count = pieces.checkpoint.moe.num_experts
    placements = place_layers(len(layers), count, mesh.size, load)
    dense = dense_shapes(pieces.model, mesh)
    pairs = zip(placements, pieces.expert_likes.values(), strict=True)
    expert_bytes = sum(holds.shape[1] * count_bytes(like) for holds, like in pairs)
    advice = "; use more devices, or --expert_memory"
    check_fits(dense, "for its weights", advice, expert_bytes)
    if (size := bytes_per_device(dense) + expert_bytes) > NOTICEABLE_BYTES:
        log.info("Loading %s of weights onto each device", size_text(size))
    if load is not None:
        log.info("Each layer's %d experts have %d slots, with replicas", count, placements[0].size)
    model = _without_experts(pieces, dense, mesh)

    def fill(layer: int, holds: np.ndarray) -> None:
        slots = jax.device_put(slots_of(holds, count), NamedSharding(mesh, PartitionSpec()))
        model.moe_layers[layer].experts.spread(_read_stacks(pieces, layer, holds, mesh), slots)

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(fill, layers, placements))
    return model


def _behind_a_cache(pieces: Pieces, budget: int, load: np.ndarray, mesh: Mesh | None) -> Loaded:
    files = ExpertFiles(pieces)
    room = slot_bytes(files, pieces.model.moe.backend, mesh)
    devices = mesh.size if mesh else 1
    slots = count_slots(budget, room, len(load), load.shape[1], devices)
    dense = dense_shapes(pieces.model, mesh)
    pool_bytes = -(-slots // devices) * room
    check_fits(dense, "for its dense weights and --expert_memory", more_bytes=pool_bytes)
    files.fill()
    model = _without_experts(pieces, dense, mesh)
    likes = [layer.experts.params for layer in model.moe_layers.values()]
    return Loaded(model, ExpertCache(files, likes, slots, load, model.moe.backend, mesh))


def _fitting_budget(pieces: Pieces, mesh: Mesh | None, demand: Demand | None) -> int | None:
    """What is left for experts on each device, or None if all of them fit."""
    model = pieces.model
    devices = devices_of(mesh)
    free = free_bytes(devices)
    dense = bytes_per_device(dense_shapes(model, mesh))
    working = working_bytes(model, demand)
    budget = room_for_experts(free, dense, working)
    stacks = [layer.experts.params for layer in model.moe_layers.values()]
    experts = count_bytes(stacks) / len(devices)
    if not experts or budget >= experts:
        return None
    least = least_budget(model, len(devices))
    require(
        budget >= least,
        f"the model needs about {size_text(memory_for(least, dense, working))} "
        "with its experts on disk, and "
        f"{size_text(free)} are free; try --dtype=int4, or a server with less --kv_memory",
    )
    log.info("Keeping %s of %s of experts in memory", size_text(budget), size_text(experts))
    return budget


def load_for_engine(
    checkpoint: Checkpoint,
    dtype: DTypeLike | None = None,
    expert_memory: int | str | None = None,
    profile: str | Path | None = None,
    reserved: np.ndarray | None = None,
    mesh: MeshOption | None = None,
    demand: Demand | None = None,
) -> Loaded:
    """The arguments are those of `Generator`. Experts that are True in `reserved` [L, E] stay in
    the cache, and a budget of "auto" leaves room for a server's `demand`."""
    mesh = inference_mesh(mesh)
    dtype = _engine_dtype(checkpoint, dtype)
    layers = checkpoint.model.moe_layers
    count = checkpoint.moe.num_experts
    has_use = expert_memory is not None or mesh is not None
    require(has_use or profile is None, "--profile needs --expert_memory or --mesh")
    load = read_usage(profile, layers, count) if profile else None
    with jax.set_mesh(None):
        if not has_use:
            return Loaded(read_model(checkpoint, dtype))
        can_cache = expert_memory is None or checkpoint.folder
        require(can_cache, "expert_memory needs a model's folder or name")
        pieces = Pieces(checkpoint, dtype)
        if str(expert_memory).lower() == "auto":
            expert_memory = _fitting_budget(pieces, mesh, demand)
        if expert_memory is None and mesh is not None:
            return Loaded(_spread_over(mesh, pieces, load))
        if expert_memory is None:
            return Loaded(read_model(checkpoint, dtype))
        budget = parse_size(str(expert_memory), "--expert_memory")
        require(layers, f"{checkpoint.name} is a dense model, so --expert_memory does not apply")
        load = np.zeros((len(layers), count)) if load is None else load
        load = load if reserved is None else np.where(reserved, np.inf, load)
        return _behind_a_cache(pieces, budget, load, mesh)
