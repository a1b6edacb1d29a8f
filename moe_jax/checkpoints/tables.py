"""The entries of the tables that say how a checkpoint spells our settings and parameters."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moe_jax.errors import InputError
from moe_jax.schema import Value


class Key(NamedTuple):
    """A key of `config.json`, and the value that transformers takes if it is left out."""

    name: str
    default: Value = None


class Rows(NamedTuple):
    """Which of a tensor's `total` rows are ours, in our order."""

    numbers: np.ndarray
    total: int


def interleaved(groups: int, sizes: Sequence[int], *chosen: int) -> Rows:
    """For a tensor whose rows come in `groups`, each with pieces of those `sizes`. Ours are the
    `chosen` pieces of all groups, one kind after another."""
    numbers = np.arange(groups * sum(sizes)).reshape(groups, -1)
    pieces = np.split(numbers, list(itertools.accumulate(sizes)), axis=1)
    return Rows(np.concatenate([pieces[own].ravel() for own in chosen]), numbers.size)


class Conversion(NamedTuple):
    """Two functions of float32 arrays: from the stored values to ours, and back."""

    read: Callable[[np.ndarray], np.ndarray]
    write: Callable[[np.ndarray], np.ndarray]


class Tensor(NamedTuple):
    """Where a checkpoint has one of our parameters. For experts, all but the name is said of each.

    Reading applies the attributes in this order, and writing undoes them.

    Attributes:
        name: `{layer}` stands for the layer's number. `{expert}` stands for an expert's, if each
            has a tensor of its own.
        transposed: whether it is stored as [in, out], where ours is [out, in]. A router's weight is
            the other way round, so it is transposed if it is stored as [E, D].
        part: if parameters of one shape are joined by rows: which part this is, and of how many.
        rows: if they are joined or ordered in another way.
        conversion: if its values or its shape differ from ours.
        heads: if its rows are split on a first axis of this size.
        is_exact: whether an export keeps it in float32.
    """

    name: str
    transposed: bool = False
    part: tuple[int, int] = (0, 1)
    rows: Rows | None = None
    conversion: Conversion | None = None
    heads: int | None = None
    is_exact: bool = False

    def own_rows(self, count: int) -> Rows:
        """Where our `count` rows are."""
        part, parts = self.part
        return self.rows or Rows(np.arange(part * count, (part + 1) * count), parts * count)

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For a parameter of that shape, or one expert's."""
        if self.conversion:
            shape = self.conversion.write(np.zeros(shape, np.float32)).shape
        rows, *columns = shape
        total = self.rows.total if self.rows else self.part[1] * rows
        if self.heads:
            return (self.heads, total // self.heads, *columns)
        return (*columns, total) if self.transposed else (total, *columns)


type Tensors = Mapping[str, tuple[Tensor, ...]]


def with_prefix(prefix: str, names: Mapping[str, str | Tensor]) -> Tensors:
    """A table in which each parameter has one tensor, or just its name."""
    tensors = {k: Tensor(own) if isinstance(own, str) else own for k, own in names.items()}
    return {ours: (own._replace(name=prefix + own.name),) for ours, own in tensors.items()}


def tensors_in(table: Tensors, parameter: str) -> list[Tensor]:
    """What a parameter such as `blocks.0.ffn.experts.up` may be stored as."""
    layer = ""
    within = parameter
    if parameter.startswith("blocks."):
        _, layer, within = parameter.split(".", 2)
    if within not in table:
        raise InputError(f"the family's table of tensors has no entry for {within}")
    return [own._replace(name=own.name.replace("{layer}", layer)) for own in table[within]]


class Parameter(NamedTuple):
    """One that is to be written."""

    tensor: Tensor
    array: np.ndarray
    is_expert: bool  # If so, its first axis is that of the experts.
    dtype: np.dtype  # To write it in.


def as_stored(parameters: Iterable[Parameter]) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors by name, each as soon as all of its rows have come."""
    joined: dict[str, np.ndarray] = {}
    missing: dict[str, int] = {}
    for tensor, array, is_expert, dtype in parameters:
        name = tensor.name
        stack = array if is_expert else array[None]
        if tensor.conversion:
            stack = np.stack([tensor.conversion.write(own.astype(np.float32)) for own in stack])
        numbers, total = tensor.own_rows(stack.shape[1])
        if name not in joined:
            joined[name] = np.empty((len(stack), total, *stack.shape[2:]), dtype)
            missing[name] = total
        joined[name][:, numbers] = stack
        missing[name] -= len(numbers)
        if missing[name]:
            continue
        stack = joined.pop(name)
        if tensor.heads:
            stack = stack.reshape(len(stack), tensor.heads, -1, *stack.shape[2:])
        stack = np.ascontiguousarray(stack.mT if tensor.transposed else stack)
        if "{expert}" in name:
            yield from ((name.format(expert=number), own) for number, own in enumerate(stack))
        else:
            yield name, stack if is_expert else stack[0]
    if joined:
        raise InputError(f"the family's table of tensors leaves rows of {min(joined)} unfilled")
