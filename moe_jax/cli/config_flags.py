"""Builds a `Config` from the defaults, a config file and `--config.FIELD=VALUE` flags."""

import dataclasses
import re
import runpy
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, FieldReference, config_flags

from moe_jax.config import Config, check_field_names, flatten
from moe_jax.errors import InputError, first_line


def read_config_file(path: str) -> dict[str, Any]:
    """The fields that the file's `get_config()` returns, by dotted name."""
    if not Path(path).expanduser().is_file():
        raise InputError(f"--config {path} is not a file")
    try:
        get_config = runpy.run_path(str(Path(path).expanduser())).get("get_config")
        values = get_config() if get_config else None
    except Exception as error:  # It is the user's own code, and may raise anything.
        raise InputError(f"{path}: {type(error).__name__}: {first_line(error)}") from None
    values = values.to_dict() if isinstance(values, ConfigDict) else values
    if not isinstance(values, Mapping):
        raise InputError(f"{path} must be Python with a get_config() that returns a ConfigDict")
    return flatten(values)


def _typed(section: Any) -> ConfigDict:
    """The section's defaults, each with the type that its flag is parsed as."""
    fields = {}
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            fields[field.name] = _typed(value)
        elif value is None:  # An `object` is parsed as a Python literal, so None is allowed.
            kind = bool if bool in typing.get_args(field.type) else object
            fields[field.name] = FieldReference(None, kind)
        else:
            fields[field.name] = value
    return ConfigDict(fields)


def _read_overrides(argv: list[str]) -> dict[str, Any]:
    matches = (re.match(r"--?(?:no)?config\.([^=]*)", argument) for argument in argv)
    check_field_names(match[1] for match in matches if match)
    parser = flags.FlagValues()
    config_flags.DEFINE_config_dict("config", _typed(Config()), flag_values=parser, sys_argv=argv)
    extra = parser(argv)[1:]
    if extra:
        raise InputError(f"unexpected argument {extra[0]!r}; flags are written --name=value")
    return parser["config"].override_values  # type: ignore[attr-defined]


def parse_config(path: str | None, argv: list[str]) -> Config:
    """`argv` is the command's name and its `--config.FIELD` flags, which win over the file."""
    values = read_config_file(path) if path else {}
    return Config.from_dict(values | _read_overrides(argv))
