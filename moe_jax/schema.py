"""Frozen dataclasses that check their fields against their annotations, and go by dotted names.

All settings are validated here: a run's config, sampling options and the server's config file.
"""

import dataclasses
import difflib
import itertools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, NoReturn, Self

from moe_jax.errors import InputError, require

Value = Any  # A setting as it comes from a flag, a file or a caller, before it has been checked.
Fields = dict[str, Value]  # Settings by dotted name, such as `moe.top_k`.


class Range(NamedTuple):
    text: str
    holds: Callable[[Value], object]


Count = Annotated[int, Range("between 1 and 2³¹ - 1", lambda v: 1 <= v < 2**31)]
Index = Annotated[int, Range("between 0 and 2³¹ - 1", lambda v: 0 <= v < 2**31)]
Positive = Annotated[float, Range("finite and above 0", lambda v: 0 < v < math.inf)]
Weight = Annotated[float, Range("finite and at least 0", lambda v: 0 <= v < math.inf)]
Share = Annotated[float, Range("at least 0 and below 1", lambda v: 0 <= v < 1)]
Fraction = Annotated[float, Range("between 0 and 1", lambda v: 0 <= v <= 1)]


class Arguments(dict[str, Value]):
    """The keyword arguments of a registered part: numbers, texts, None, or tuples of those."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __setitem__(self, key: str, value: Value) -> NoReturn:
        raise TypeError("a config's arguments cannot be changed")

    def __reduce__(self) -> tuple[type, tuple[Fields]]:
        return Arguments, (dict(self),)


def _plain_argument(name: str, value: Value) -> Value:
    if isinstance(value, list | tuple):
        return tuple(_plain_argument(name, item) for item in value)
    if value is None or isinstance(value, bool | str):
        return value
    is_number = isinstance(value, numbers.Real) and not math.isnan(value)
    require(is_number, f"{name} must be a number, a text, None or a tuple of those, got {value!r}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


_ACCEPTED: dict[type, type] = {int: numbers.Integral, float: numbers.Real, Path: str}


class _Checker(NamedTuple):
    """Turns values into plain Python values of the type and range that an annotation gives."""

    quotes_values: bool

    def refuse(self, name: str, wanted: str, value: Value) -> NoReturn:
        got = f", got {value!r}" if self.quotes_values else ""
        raise InputError(f"{name} must be {wanted}{got}")

    def check(self, name: str, value: Value, kind: Value) -> Value:
        origin = typing.get_origin(kind)
        args = typing.get_args(kind)
        if origin in (typing.Union, types.UnionType):
            if value is None and type(None) in args:
                return None
            tables = [arg for arg in args if typing.get_origin(arg) is dict]
            return self.check(name, value, tables[0] if tables and _is_table(value) else args[0])
        if origin is Annotated:
            value = self.check(name, value, args[0])
            return value if args[1].holds(value) else self.refuse(name, args[1].text, value)
        if origin is Literal:
            return value if value in args else self.refuse(name, f"one of {', '.join(args)}", value)
        if origin is tuple:
            values = value if isinstance(value, list | tuple) else [value]
            return tuple(self.check(name, item, args[0]) for item in values)
        is_section = isinstance(kind, type) and issubclass(kind, Section)
        if origin is dict or kind is Arguments or (is_section and not isinstance(value, kind)):
            return self._table(name, value, kind)
        return self._single(name, value, kind)

    def _table(self, name: str, values: Value, kind: Value) -> Value:
        if not _is_table(values):
            self.refuse(name, "a table of fields", values)
        if kind is Arguments:
            return Arguments({k: _plain_argument(f"{name}.{k}", v) for k, v in values.items()})
        if typing.get_origin(kind) is not dict:
            return section_from(kind, values, f"{name}.")
        key_kind, value_kind = typing.get_args(kind)
        table = {}
        for key, value in values.items():
            is_number = key_kind is not str and str(key).isdecimal() and len(str(key)) < 20
            number = int(key) if is_number else key
            checked = self.check(f"each key of {name}", number, key_kind)
            table[checked] = self.check(f"{name}.{key}", value, value_kind)
        return table

    def _single(self, name: str, value: Value, kind: Value) -> Value:
        if kind is bool and isinstance(value, str):  # As a flag spells it.
            value = {"true": True, "false": False}.get(value.lower(), value)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        accepted = _ACCEPTED.get(kind) or kind
        if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
            self.refuse(name, f"of type {kind.__name__}", value)
        try:
            return kind(value) if kind in (int, float, Path) else value
        except OverflowError:
            raise InputError(f"{name} is too large for a float") from None


def _is_table(value: Value) -> bool:
    return hasattr(value, "items")  # A ConfigDict is no Mapping.


@dataclass(frozen=True, kw_only=True)
class Section:
    """Settings that know which of them were given, even where that was the default's value."""

    _prefix: ClassVar[str] = ""
    _quotes_values: ClassVar[bool] = True  # In errors. False where a value may be a secret.
    _given: InitVar[frozenset[str]] = frozenset()  # As an InitVar, it survives `replace`.

    def __new__(cls, **values: Value) -> Self:
        section = super().__new__(cls)
        # `dataclasses.replace` passes its caller's changes, then `_given`, then what it copies.
        named = itertools.takewhile(lambda name: name != "_given", values)
        object.__setattr__(section, "_given", frozenset(named).union(values.get("_given", ())))
        return section

    def __post_init__(self, _given: frozenset[str]) -> None:
        checker = _Checker(self._quotes_values)
        for field in dataclasses.fields(self):
            value = checker.check(self._prefix + field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
        self._check_together()

    def _check_together(self) -> None:
        """Checks the rules that span several fields."""


def section_from[SomeSection: Section](
    kind: type[SomeSection], values: Fields, prefix: str = ""
) -> SomeSection:
    """A section from a nested table, such as a TOML file's. `prefix` says where that table is."""
    kinds = {field.name: field.type for field in dataclasses.fields(kind)}
    for name in values:
        near = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(name, kinds, 1))
        require(name in kinds, f"{prefix}{name[:100]} is no field{near}")
    checker = _Checker(kind._quotes_values)
    return kind(**{k: checker.check(prefix + k, v, kinds[k]) for k, v in values.items()})


def given_fields(section: Section, prefix: str = "") -> Fields:
    """By dotted name, the fields that were given when a section was made."""
    fields: Fields = {}
    for field in dataclasses.fields(section):
        name = prefix + field.name
        value = getattr(section, field.name)
        if isinstance(value, Section):
            fields |= given_fields(value, f"{name}.")
        elif isinstance(value, Arguments):
            fields |= flatten(value, f"{name}.")
        elif field.name in vars(section)["_given"] or value != field.default:
            fields[name] = value
    return fields


def build_section[SomeSection: Section](
    kind: type[SomeSection], flat: Mapping[str, Value], prefix: str
) -> SomeSection:
    """A section from those dotted names that begin with `prefix`."""
    checker = _Checker(kind._quotes_values)
    values: Fields = {}
    for field in dataclasses.fields(kind):
        name = prefix + field.name
        if field.type is Arguments:
            own = (key for key in flat if key.startswith(f"{name}."))
            values[field.name] = {key.removeprefix(f"{name}."): flat[key] for key in own}
        elif isinstance(field.type, type) and issubclass(field.type, Section):
            values[field.name] = build_section(field.type, flat, f"{name}.")
        elif name in flat:
            values[field.name] = checker.check(name, flat[name], field.type)
    return kind(**values)


def flatten(values: Mapping[str, Value], prefix: str = "") -> Fields:
    """Nested values by dotted name, such as `moe.top_k`."""
    flat: Fields = {}
    for key, value in values.items():
        if _is_table(value):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
