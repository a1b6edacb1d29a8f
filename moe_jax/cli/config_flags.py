"""Builds a `Config` from the defaults, a config file and `--config.FIELD=VALUE` flags."""

import dataclasses
import json
import re
import runpy
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, FieldReference, config_flags

from moe_jax.cli.flags import read_some, refuse_any
from moe_jax.config import Config, check_field_names, chosen_fields
from moe_jax.errors import InputError, first_line
from moe_jax.schema import flatten


def call_config_file(path: str, function: str) -> Any:
    """What a function of a Python file returns. The file may import those beside it."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"--config {path} is not a file")
    sys.path.append(str(file.absolute().parent))
    try:
        if file.name == "config.json":
            values = json.loads(file.read_bytes()).get(function.removeprefix("get_"))
        else:
            values = runpy.run_path(str(file)).get(function, lambda: None)()
    except Exception as error:  # It is the user's own code, and may raise anything.
        raise InputError(f"{path}: {type(error).__name__}: {first_line(error)}") from None
    finally:
        sys.path.remove(str(file.absolute().parent))
    if not isinstance(values, Mapping | ConfigDict):
        raise InputError(
            f"{path} must be Python with a {function}() that returns a dict or ConfigDict"
        )
    return values


def read_config_file(path: str) -> dict[str, Any]:
    """By dotted name, the fields that a file's `get_config()` or a run's `config.json` sets."""
    return chosen_fields(call_config_file(path, "get_config"))


def _typed(section: Any) -> ConfigDict:
    """The section's defaults, each with the type that its flag is parsed as."""
    fields = {}
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            fields[field.name] = _typed(value)
        elif value is None:  # An `object` is parsed as a Python literal, so None is allowed.
            fields[field.name] = FieldReference(None, object)
        else:
            fields[field.name] = value
    return ConfigDict(fields)


def _read_overrides(argv: list[str], own_flags: Iterable[str]) -> dict[str, Any]:
    matches = (re.match(r"--?(?:no)?config\.([^=]*)", argument) for argument in argv)
    check_field_names(match[1] for match in matches if match)
    parser = flags.FlagValues()
    config_flags.DEFINE_config_dict("config", _typed(Config()), flag_values=parser, sys_argv=argv)
    fields = (f"config.{name}" for name in flatten(Config().to_dict()))
    refuse_any(parser(argv, known_only=True)[1:], [*own_flags, *fields])
    return parser["config"].override_values  # type: ignore[attr-defined]


def read_settings(argv: list[str], kinds: dict[str, type]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The command's own flags with `--config`, and the fields that `--config.FIELD` flags set."""
    given, others = read_some(argv, kinds | {"config": str})
    return given, _read_overrides(others, kinds)


def parse_settings(
    argv: list[str], kinds: dict[str, type]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """As `read_settings`, with the file's fields too. Flags win over the file."""
    given, overrides = read_settings(argv, kinds)
    return given, (read_config_file(given["config"]) if given.get("config") else {}) | overrides
