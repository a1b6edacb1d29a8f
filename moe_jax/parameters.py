"""What each parameter is for. Sharding, optimizer groups, weight decay, quantisation, offloading
and counting all read this, and never a parameter's name."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
from flax import nnx

from moe_jax.trees import PyTree, map_leaves, named_leaves

Role = Literal["embedding", "head", "norm", "mixer", "dense", "router", "expert", "other"]
# "expert" is the axis along which experts are stacked, and "embed" is the model's width.
Axis = Literal["expert", "embed", "hidden", "heads", "vocab"] | None


@dataclasses.dataclass(frozen=True)
class ParamInfo:
    """The metadata that a parameter carries as `info`, as in `nnx.Param(array, info=...)`.

    Attributes:
        role: the part of the model that it belongs to.
        axes: the logical name of each axis, or None for an axis that has none.
        training_only: whether inference never reads it.
        is_spread: whether its experts are split over all devices of a mesh, each whole on one.
        is_frozen: whether training leaves it as the base model has it, and does not save it.
        takes_adapter: False for a matrix that LoRA leaves alone.
    """

    role: Role
    axes: tuple[Axis, ...]
    training_only: bool = False
    is_spread: bool = False
    is_frozen: bool = False
    takes_adapter: bool = True

    @property
    def is_matrix(self) -> bool:
        """Whether it is a matrix or a stack of them, as opposed to a scale or a bias."""
        return len(self.axes) - self.axes.count("expert") >= 2

    @property
    def allows_low_precision(self) -> bool:
        """A router stays exact, or it would choose other experts. So does an unknown layer."""
        return self.is_matrix and self.role not in ("router", "other")


def is_frozen(variable: nnx.Variable) -> bool:
    info = variable.get_metadata().get("info")
    return info is not None and info.is_frozen


def is_trained(_path: object, variable: nnx.Variable) -> bool:
    """An NNX filter for the parameters that are not frozen."""
    return isinstance(variable, nnx.Param) and not is_frozen(variable)


def update_info(variable: nnx.Variable, **changes: PyTree) -> None:
    variable.set_metadata(info=dataclasses.replace(variable.info, **changes))


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def map_parameters[Tree](function: Callable[[jax.Array, ParamInfo], object], tree: Tree) -> Tree:
    """Maps each array of a module, its state or its optimizer's state, with that array's info.

    An array without one has the role "other". So has one whose shape no longer fits its info, such
    as a factored moment.
    """

    def visit(node: object) -> object:
        info = node.get_metadata().get("info") if isinstance(node, nnx.Variable) else None

        def visit_leaf(leaf: jax.Array) -> object:
            if info is None or len(info.axes) > leaf.ndim:
                return function(leaf, ParamInfo("other", (None,) * leaf.ndim))
            return function(leaf, info)

        return map_leaves(visit_leaf, node)

    return jax.tree.map(visit, tree, is_leaf=_is_variable)


def named_infos(tree: object) -> dict[str, ParamInfo]:
    """By the names of `named_leaves`, and in the same order."""
    return named_leaves(map_parameters(lambda _, info: info, tree))


def label_parameters(module: object, role: Role) -> None:
    """Gives `role` to those of a module's variables that have no info, as a user's may not."""
    for variable in jax.tree.leaves(module, is_leaf=_is_variable):
        if isinstance(variable, nnx.Variable) and "info" not in variable.get_metadata():
            variable.set_metadata(info=ParamInfo(role, (None,) * variable.ndim))
