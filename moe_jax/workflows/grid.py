"""The cells of a sweep. Imports no JAX, so that a bad grid is refused at once."""

import itertools
import math
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from moe_jax.config import Config, check_field_names
from moe_jax.errors import InputError, require
from moe_jax.schema import Fields, Value, flatten

MAX_CELLS = 10_000
_MAX_NAME = 120


class Cell(NamedTuple):
    name: str  # Of its run folder. It stays the same when the grid grows.
    labels: dict[str, str]  # Its place on each axis but the seed.
    seed: int
    fields: Fields


def _choices(axis: str, values: Value) -> dict[str, Fields]:
    """By label, the fields that each place on an axis sets."""
    if isinstance(values, Mapping) and axis != "seed":
        require(
            values and all(isinstance(fields, Mapping) for fields in values.values()),
            f"the sweep's axis {axis!r} must map each label to the fields that it sets",
        )
        return {str(label): flatten(fields) for label, fields in values.items()}
    require(
        hasattr(values, "__len__") and not isinstance(values, str | set) and len(values),
        f"the sweep's axis {axis!r} must be a list of values, or a dict of named settings",
    )
    choices = {str(value): {axis: value} for value in values}
    is_distinct = len({repr(v) if isinstance(v, list | dict) else v for v in values}) == len(values)
    require(
        is_distinct and len(choices) == len(values), f"the sweep's axis {axis!r} has a value twice"
    )
    return choices


def _folder_name(labels: dict[str, str]) -> str:
    text = ",".join(f"{axis}={label}" for axis, label in labels.items())
    name = re.sub(r"[^a-z0-9_.,=+-]+", "_", text.lower())[:_MAX_NAME]
    return name if name == text else f"{name}-{zlib.crc32(text.encode()):08x}"


def make_cells(
    base: Mapping[str, Value], grid: Mapping[str, Value], fixed: Mapping[str, Value] | None = None
) -> list[Cell]:
    """Every combination of the grid's axes over `base`, one seed after another.

    Args:
        base: fields by dotted name, which the grid overrides.
        grid: for each axis, a field's name and its values, or any name and named settings.
        fixed: fields that override the base, and that the grid may not vary.
    """
    require(
        isinstance(grid, Mapping) and grid, "get_sweep() must return a dict with an axis or more"
    )
    fixed = dict(fixed or {})
    base = flatten(base)
    axes = {axis: _choices(axis, values) for axis, values in grid.items()}
    owners: dict[str, str] = {}
    for axis, choices in axes.items():
        for name in {name for fields in choices.values() for name in fields}:
            check_field_names([name])
            require(name not in fixed, f"the sweep varies {name}, so a flag cannot set it")
            require(name != "seed" or axis == "seed", "seeds must be an axis of their own")
            other = owners.setdefault(name, axis)
            require(other == axis, f"the sweep's axes {other!r} and {axis!r} both set {name}")
    seeds = axes.pop("seed", None) or _choices("seed", [(base | fixed).get("seed", 0)])
    count = len(seeds) * math.prod(map(len, axes.values()))
    require(count <= MAX_CELLS, f"the sweep has {count:,} cells, and the limit is {MAX_CELLS:,}")

    cells = []
    for seed, *places in itertools.product(seeds, *axes.values()):
        labels = dict(zip(axes, places, strict=True))
        fields = base | fixed | seeds[seed]
        for axis, label in labels.items():
            fields |= axes[axis][label]
        name = _folder_name(labels | {"seed": seed})
        try:
            if not fields.get("init_from"):  # Which may change what fits together.
                Config.from_dict(fields)
        except InputError as error:
            raise InputError(f"cell {name}: {error}") from None
        cells.append(Cell(name, labels, int(fields["seed"]), fields))
    return cells
