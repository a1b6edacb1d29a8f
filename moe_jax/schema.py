"""Frozen dataclasses that check their fields against their annotations, and go by dotted names."""

import dataclasses
import itertools
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from moe_jax.errors import InputError, require


class Range(NamedTuple):
    text: str
    holds: typing.Callable[[float], bool]


Count = Annotated[int, Range("between 1 and 2³¹ - 1", lambda v: 1 <= v < 2**31)]
Index = Annotated[int, Range("between 0 and 2³¹ - 1", lambda v: 0 <= v < 2**31)]
Positive = Annotated[float, Range("finite and above 0", lambda v: 0 < v < math.inf)]
Weight = Annotated[float, Range("finite and at least 0", lambda v: 0 <= v < math.inf)]
Share = Annotated[float, Range("at least 0 and below 1", lambda v: 0 <= v < 1)]
Fraction = Annotated[float, Range("between 0 and 1", lambda v: 0 <= v <= 1)]


def _checked(name: str, value: Any, kind: Any) -> Any:
    """`value` as a plain Python value of the type and range that the annotation `kind` gives."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else _checked(name, value, args[0])
    if origin is Annotated:
        value = _checked(name, value, args[0])
        require(args[1].holds(value), f"{name} must be {args[1].text}, got {value}")
        return value
    if origin is Literal:
        require(value in args, f"{name} must be one of {', '.join(args)}, got {value!r}")
        return value
    if origin is tuple:
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked(name, item, args[0]) for item in values)
    if kind is bool and isinstance(value, str):  # As a flag spells it.
        value = {"true": True, "false": False}.get(value.lower(), value)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    fits = isinstance(value, accepted) and isinstance(value, bool) == (kind is bool)
    require(fits, f"{name} must be of type {kind.__name__}, got {value!r}")
    try:
        return kind(value) if kind in (int, float) else value
    except OverflowError:
        raise InputError(f"{name} is too large for a float") from None


@dataclass(frozen=True, kw_only=True)
class Section:
    """Settings that know which of them were given, even where that was the default's value."""

    _prefix: ClassVar[str] = ""
    _given: InitVar[frozenset[str]] = frozenset()  # As an InitVar, it survives `replace`.

    def __new__(cls, **values: Any) -> Self:
        section = super().__new__(cls)
        # `dataclasses.replace` passes its caller's changes, then `_given`, then what it copies.
        named = itertools.takewhile(lambda name: name != "_given", values)
        object.__setattr__(section, "_given", frozenset(named).union(values.get("_given", ())))
        return section

    def __post_init__(self, _given: frozenset[str]) -> None:
        for field in dataclasses.fields(self):
            value = _checked(self._prefix + field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
        self._check_together()

    def _check_together(self) -> None:
        """Checks the rules that span several fields."""


def given_fields(section: Section, prefix: str = "") -> dict[str, Any]:
    """By dotted name, the fields that were given when a section was made."""
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        name = prefix + field.name
        value = getattr(section, field.name)
        if isinstance(value, Section):
            fields |= given_fields(value, f"{name}.")
        elif field.name in vars(section)["_given"] or value != field.default:
            fields[name] = value
    return fields


def build_section(section: Any, flat: Mapping[str, Any], prefix: str) -> Any:
    """A section from those dotted names that begin with `prefix`."""
    values = {}
    for field in dataclasses.fields(section):
        name = prefix + field.name
        if dataclasses.is_dataclass(field.type):
            values[field.name] = build_section(field.type, flat, f"{name}.")
        elif name in flat:
            values[field.name] = _checked(name, flat[name], field.type)
    return section(**values)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values by dotted name, such as `moe.top_k`."""
    flat = {}
    for key, value in values.items():
        nested = hasattr(value, "items")  # A ConfigDict is no Mapping.
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat
