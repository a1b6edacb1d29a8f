"""Builds the mesh, and refuses one that does not fit the devices or the model."""

import contextlib
import itertools
import logging
import math
import re
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from moe_jax.config import Config
from moe_jax.errors import InputError, require
from moe_jax.trees import PyTree

log = logging.getLogger(__name__)

AXES = ("data", "expert", "model")
Shape = tuple[int, int, int]
MeshOption = str | Mapping[str, int] | Mesh  # Such as "expert=4,model=2".


def _name(shape: Shape) -> str:
    return "×".join(map(str, shape))


def _device_misfit(shape: Shape, devices: int, processes: int) -> str | None:
    size = math.prod(shape)
    if min(shape) < 1:
        return "each axis needs at least 1 device"
    if size > devices:
        hint = " (JAX_NUM_CPU_DEVICES simulates more)" if jax.default_backend() == "cpu" else ""
        return f"it needs {size} devices and JAX sees {devices}{hint}"
    if size % processes:
        return f"its {size} devices cannot be shared evenly by {processes} processes"
    return None


def _model_misfit(shape: Shape, config: Config) -> str | None:
    data, expert, model = shape
    microbatches = config.optimizer.microbatches
    rows = "data.batch_size" + (" / optimizer.microbatches" if microbatches > 1 else "")
    splits = [
        ("mesh.model", model, "model.num_heads", config.model.num_heads),
        ("mesh.model", model, "model.num_kv_heads", config.model.kv_heads),
        ("mesh.data × mesh.expert", data * expert, rows, config.data.batch_size // microbatches),
    ]
    if config.model.moe_layers:
        splits.insert(0, ("mesh.expert", expert, "moe.num_experts", config.moe.num_experts))
        splits.append(("mesh.model", model, "moe.d_expert", config.moe.d_expert))
    if config.model.dense_layers:
        splits.append(("mesh.model", model, "model.d_dense", config.model.d_dense))
    for axis, parts, field, size in splits:
        if size % parts:
            return f"{axis} ({parts}) does not divide {field} ({size})"
    return None


def check_model_fits(config: Config) -> None:
    """As `check_mesh`, for devices that need not be here."""
    reason = _model_misfit(config.mesh.shape, config)
    if reason:
        raise InputError(f"the mesh {_name(config.mesh.shape)} does not fit: {reason}")


def check_mesh(config: Config, devices: int, processes: int) -> None:
    """Raises InputError if the config's mesh does not fit, naming the nearest one that does."""

    def misfit(shape: Shape) -> str | None:
        return _device_misfit(shape, devices, processes) or _model_misfit(shape, config)

    asked = config.mesh.shape
    reason = misfit(asked)
    if reason is None:
        return

    def distance(shape: Shape) -> tuple[float, float]:
        changes = (abs(math.log(new / old)) for new, old in zip(shape, asked, strict=True))
        return abs(math.log(math.prod(shape) / math.prod(asked))), sum(changes)

    candidates = (
        (data, expert, model)
        for model in range(1, devices + 1)
        for expert in range(1, devices // model + 1)
        for data in range(1, devices // (model * expert) + 1)
    )
    best = min(itertools.filterfalse(misfit, candidates), key=distance, default=None)
    advice = "No mesh fits this config on these processes"
    if best:
        flags = (f"--config.mesh.{axis}={size}" for axis, size in zip(AXES, best, strict=True))
        advice = f"{_name(best)} would: {' '.join(flags)}"
    raise InputError(f"the mesh {_name(asked)} does not fit: {reason}. {advice}")


def make_mesh(data: int = 1, expert: int = 1, model: int = 1) -> Mesh:
    """A mesh over the first devices of each process. Neighbours share `model`, then `expert`."""
    shape = (data, expert, model)
    processes = jax.process_count()
    reason = _device_misfit(shape, jax.device_count(), processes)
    if reason:
        raise InputError(f"the mesh {_name(shape)} does not fit: {reason}")
    size = math.prod(shape)
    devices = [d for p in range(processes) for d in jax.local_devices(p)[: size // processes]]
    if jax.device_count() > 1:
        log.info(
            "Mesh: %s (data×expert×model) uses %d of %d devices",
            *(_name(shape), size, jax.device_count()),
        )
    return Mesh(np.reshape(devices, shape), AXES, (AxisType.Auto,) * len(AXES))


def parse_mesh(sizes: str | Mapping[str, int]) -> dict[str, int]:
    """The sizes of the axes `expert` and `model`, from a text such as "expert=4,model=2"."""
    text = (
        ",".join(f"{k}={v}" for k, v in sizes.items()) if isinstance(sizes, Mapping) else str(sizes)
    )
    require(
        "data" not in text, "inference has no data axis; run a process for each copy of a model"
    )
    parts = [re.fullmatch(r"\s*(expert|model)\s*=\s*([1-9]\d{0,5})\s*", p) for p in text.split(",")]
    found = {part[1]: int(part[2]) for part in parts if part}
    require(
        len(found) == len(parts),
        f"the mesh must be sizes from 1 up, written as in expert=4,model=2, not {text!r}",
    )
    return found


def inference_mesh(option: MeshOption | None) -> Mesh | None:
    """The mesh that an option names, or else that of `jax.set_mesh`. None for a single device."""
    mesh = jax.sharding.get_mesh() if option is None else option
    if not isinstance(mesh, Mesh):
        mesh = make_mesh(**parse_mesh(mesh))
    if mesh.size <= 1:
        return None
    require(not mesh.is_multi_process, "inference needs a mesh within one process")
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * mesh.devices.ndim)


def mesh_of(tree: PyTree) -> Mesh | None:
    """The mesh that a tree's first array lies on. None for a single device."""
    sharding = getattr(jax.tree.leaves(tree)[0], "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    return inference_mesh(mesh) if isinstance(mesh, Mesh) else None


def devices_of(mesh: Mesh | None) -> list[jax.Device]:
    return jax.local_devices()[:1] if mesh is None else list(mesh.devices.flat)


def only_on_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager:
    """Sets that mesh or none, whatever the caller has set. It is quick if nothing changes."""
    is_unchanged = mesh is None and jax.sharding.get_abstract_mesh().empty
    return contextlib.nullcontext() if is_unchanged else jax.set_mesh(mesh)
