"""Where each array lives on the mesh.

Tokens are split over `data` and `expert`. Experts are split over `expert`, and hidden widths and
heads over `model`. A dense matrix is also *stored* split over `expert`, and gathered for each use.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from moe_jax.experts import ExpertParams
from moe_jax.trees import path_names

TOKEN_AXES = ("data", "expert")

Axes = tuple[str, ...]

# For each parameter's name, which of its last two axes `model` splits. The other is D.
_MODEL_AXIS = dict.fromkeys(("queries", "keys", "values", "gate", "up", "head", "embedding"), 0)
_MODEL_AXIS |= dict.fromkeys(("out", "down"), 1)


def current_mesh() -> AbstractMesh | None:
    """The mesh of `jax.set_mesh`. None if it has one device, or inside `jax.shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 and not mesh.manual_axes else None


def with_auto_axes(function: Callable[..., Any], out_specs: Any) -> Callable[..., Any]:
    """Lets the compiler place `function`'s arrays, also on a mesh whose axes are explicit."""
    mesh = current_mesh()
    if mesh is None or not mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, out_sharding=out_specs)


def fitting_spec(mesh: Mesh | AbstractMesh, shape: tuple[int, ...], *splits: Axes) -> PartitionSpec:
    """Splits each leading axis over those of its mesh axes that exist and that divide it."""
    entries = []
    for size, axes in zip(shape, splits, strict=False):
        kept: list[str] = []
        for axis in axes:
            if mesh.shape.get(axis, 1) > 1 and size % axes_size(mesh, (*kept, axis)) == 0:
                kept.append(axis)
        entries.append(tuple(kept) or None)
    return PartitionSpec(*entries)


def axes_size(mesh: Mesh | AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape.get(axis, 1) for axis in axes)


def _parameter_spec(
    mesh: Mesh | AbstractMesh, name: str, has_experts: bool, shape: tuple[int, ...], storage: Axes
) -> PartitionSpec:
    if len(shape) < 2:
        return PartitionSpec()
    if has_experts:
        storage = tuple(axis for axis in storage if axis != "expert")
    splits: list[Axes] = [(), ()]
    wide = _MODEL_AXIS.get(name)
    if wide is not None and shape[wide - 2] % axes_size(mesh, ("model",)) == 0:
        splits[wide], splits[1 - wide] = ("model",), storage
    elif storage:  # A router, or a vocabulary of an awkward size: used whole, but stored split.
        splits[0 if wide is None else 1 - wide] = (*storage, "model")
    splits = [("expert",), *splits] if has_experts else splits
    stacked = [()] * (len(shape) - len(splits))  # Layers, as `scan` takes them.
    return fitting_spec(mesh, shape, *stacked, *splits)


def _map_specs(
    function: Callable[[Any, PartitionSpec], Any],
    tree: Any,
    mesh: Mesh | AbstractMesh,
    storage: Axes,
) -> Any:
    def visit(names: list[str], node: Any) -> Any:
        if isinstance(node, ExpertParams):
            return ExpertParams(*(visit(["experts", k], w) for k, w in node._asdict().items()))
        has_experts = names[-2:-1] == ["experts"]
        return function(node, _parameter_spec(mesh, names[-1], has_experts, node.shape, storage))

    return jax.tree.map_with_path(
        lambda path, node: visit(path_names(path), node),
        tree,
        is_leaf=lambda node: isinstance(node, ExpertParams),
    )


def parameter_shardings(tree: Any, mesh: Mesh, over_data: bool = False) -> Any:
    """How to store `ExpertParams`, a `MoE`, a `Transformer`, or a tree of them or their moments.

    Args:
        tree: arrays, or their shapes from `jax.eval_shape`. Leaves are known by their names.
        mesh: with any of the axes `data`, `expert` and `model`.
        over_data: split over `data` too. That saves memory, and costs a gather for each use.
    """
    storage = ("expert", "data") if over_data else ("expert",)
    return _map_specs(lambda _, spec: NamedSharding(mesh, spec), tree, mesh, storage)


def placed(shapes: Any, mesh: Any, over_data: bool = False) -> Any:
    """Shapes, each with its sharding. With an empty mesh, all are on the first device."""
    if mesh.empty:
        device = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        places = jax.tree.map(lambda _: device, shapes)
    else:
        places = parameter_shardings(shapes, mesh, over_data)
    return jax.tree.map(
        lambda leaf, where: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where),
        shapes,
        places,
    )


def gathered(tree: Any) -> Any:
    """Parameters as they are used: whole, but for their experts and their split over `model`.

    Left to itself, the compiler may instead move the activations to where the weights are stored.
    """
    mesh = current_mesh()
    return tree if mesh is None else _map_specs(jax.lax.with_sharding_constraint, tree, mesh, ())


def as_used(shapes: Any, mesh: AbstractMesh) -> Any:
    """Shapes, with the shardings that `gathered` gives."""
    return _map_specs(
        lambda leaf, spec: leaf.update(sharding=NamedSharding(mesh, spec)), shapes, mesh, ()
    )


def split_by_token(x: jax.Array) -> jax.Array:
    """Keeps activations [B, ...] split by row."""
    mesh = current_mesh()
    if mesh is None:
        return x
    return jax.lax.with_sharding_constraint(x, fitting_spec(mesh, x.shape, TOKEN_AXES))
