"""Where each array lives on the mesh.

Tokens are split over `data` and `expert`. Experts are split over `expert`, and hidden widths and
heads over `model`. A dense matrix is also *stored* split over `expert`, and gathered for each use.
"""

import math
from collections.abc import Callable

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from moe_jax.experts import ExpertParams
from moe_jax.parameters import ParamInfo, map_parameters
from moe_jax.trees import Leaf, PyTree

TOKEN_AXES = ("data", "expert")

Axes = tuple[str, ...]

AnyMesh = Mesh | AbstractMesh
NO_MESH = AbstractMesh((), ())

_SPLIT_OVER_MODEL = ("hidden", "heads", "vocab")


def current_mesh() -> AbstractMesh | None:
    """The mesh of `jax.set_mesh`. None if it has one device, or inside `jax.shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 and not mesh.manual_axes else None


def with_auto_axes[**Arguments, Result](
    function: Callable[Arguments, Result], out_specs: PyTree
) -> Callable[Arguments, Result]:
    """Lets the compiler place `function`'s arrays, also on a mesh whose axes are explicit."""
    mesh = current_mesh()
    if mesh is None or not mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, out_sharding=out_specs)


def fitting_spec(mesh: AnyMesh, shape: tuple[int, ...], *splits: Axes) -> PartitionSpec:
    """Splits each leading axis over those of its mesh axes that exist and that divide it."""
    entries = []
    for size, axes in zip(shape, splits, strict=False):
        kept: list[str] = []
        for axis in axes:
            if mesh.shape.get(axis, 1) > 1 and size % axes_size(mesh, (*kept, axis)) == 0:
                kept.append(axis)
        entries.append(tuple(kept) or None)
    return PartitionSpec(*entries)


def axes_size(mesh: AnyMesh, axes: Axes) -> int:
    return math.prod(mesh.shape.get(axis, 1) for axis in axes)


def _parameter_spec(mesh: AnyMesh, leaf: Leaf, info: ParamInfo, storage: Axes) -> PartitionSpec:
    """`storage` are the mesh axes over which it is split only to save memory."""
    shape = leaf.shape
    if info.is_spread:
        return PartitionSpec(mesh.axis_names)
    if len(info.axes) < 2:
        return PartitionSpec()
    axes = (None,) * (len(shape) - len(info.axes)) + info.axes  # Layers, as `scan` stacks them.
    splits: list[Axes] = [("expert",) if axis == "expert" else () for axis in axes]
    if "expert" in axes:
        storage = tuple(axis for axis in storage if axis != "expert")
    wide = next((i for i, axis in enumerate(axes) if axis in _SPLIT_OVER_MODEL), None)
    if wide is not None and shape[wide] % axes_size(mesh, ("model",)) == 0:
        splits[wide] = ("model",)
    elif storage:  # A router, or a vocabulary of an awkward size: used whole, but stored split.
        storage = (*storage, "model")
    if info.is_matrix and storage:
        splits[axes.index("embed") if "embed" in axes else -2] = storage
    return fitting_spec(mesh, shape, *splits)


def _map_specs[Tree](
    function: Callable[[PyTree, PartitionSpec], object], tree: Tree, mesh: AnyMesh, storage: Axes
) -> Tree:
    def visit(weight: PyTree, info: ParamInfo) -> object:
        return jax.tree.map(
            lambda leaf: function(leaf, _parameter_spec(mesh, leaf, info, storage)), weight
        )

    def visit_node(node: PyTree) -> PyTree:
        if not isinstance(node, ExpertParams):
            return map_parameters(visit, node)
        arrays = {
            name: visit(node.arrays[name], ParamInfo("expert", ("expert", *axes)))
            for name, axes in node.form.axes.items()
        }
        return node.replace(**arrays)

    return jax.tree.map(
        visit_node, tree, is_leaf=lambda node: isinstance(node, ExpertParams | nnx.Variable)
    )


def expert_specs(params: ExpertParams, mesh: AnyMesh) -> ExpertParams:
    """How a layer's experts are split while they are used."""
    return _map_specs(lambda _, spec: spec, params, mesh, ())


def parameter_shardings(tree: PyTree, mesh: AnyMesh, over_data: bool = False) -> PyTree:
    """How to store `ExpertParams`, a `MoE`, a `Transformer`, or a tree of them or their moments.

    Args:
        tree: arrays, or their shapes from `jax.eval_shape`. Our parameters say how they are
            split. Any other matrix is split along its first axis, and gathered for each use.
        mesh: with any of the axes `data`, `expert` and `model`.
        over_data: split over `data` too. That saves memory, and costs a gather for each use.
    """
    storage = ("expert", "data") if over_data else ("expert",)
    return _map_specs(lambda _, spec: NamedSharding(mesh, spec), tree, mesh, storage)


def placed[Tree](shapes: Tree, mesh: AnyMesh, over_data: bool = False) -> Tree:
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


def gathered[Tree](tree: Tree) -> Tree:
    """Parameters as they are used: whole, but for their experts and their split over `model`.

    Left to itself, the compiler may instead move the activations to where the weights are stored.
    """
    mesh = current_mesh()
    return tree if mesh is None else _map_specs(jax.lax.with_sharding_constraint, tree, mesh, ())


def as_used[Tree](shapes: Tree, mesh: AnyMesh) -> Tree:
    """Shapes, with the shardings that `gathered` gives."""
    return _map_specs(
        lambda leaf, spec: leaf.update(sharding=NamedSharding(mesh, spec)), shapes, mesh, ()
    )


def replicated[Tree](tree: Tree) -> Tree:
    """Has every device hold all of it."""
    if current_mesh() is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec())


def head_axes(mesh: AnyMesh, heads: int) -> PartitionSpec:
    """Splits the second axis of the KV cache or a step's heads [:, heads, ...] as far as it can."""
    others = (axis for axis in mesh.axis_names if axis != "model")
    return fitting_spec(mesh, (1, heads), (), ("model", *others))


def split_by_token(x: jax.Array) -> jax.Array:
    """Keeps activations [B, ...] split by row."""
    mesh = current_mesh()
    if mesh is None:
        return x
    return jax.lax.with_sharding_constraint(x, fitting_spec(mesh, x.shape, TOKEN_AXES))
