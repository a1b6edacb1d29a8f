"""Builds a `Config` from the defaults, a config file and `--config.FIELD=VALUE` flags."""

import ast
import dataclasses
import re
from collections.abc import Iterable

from absl import flags
from ml_collections import ConfigDict, FieldReference, config_flags

from moe_jax.cli.flags import read_some, refuse_any
from moe_jax.cli.user_files import call_config_file
from moe_jax.config import Config, check_field_names, chosen_fields, is_argument
from moe_jax.schema import Arguments, Fields, Section, Value, flatten


def read_config_file(path: str) -> Fields:
    """By dotted name, the fields that a file's `get_config()` or a run's `config.json` sets."""
    return chosen_fields(call_config_file(path, "get_config"))


def _typed(section: Section) -> ConfigDict:
    """The section's defaults, each with the type that its flag is parsed as."""
    fields = {}
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if isinstance(value, Section):
            fields[field.name] = _typed(value)
        elif value is None:  # An `object` is parsed as a Python literal, so None is allowed.
            fields[field.name] = FieldReference(None, object)
        elif not isinstance(value, Arguments):
            fields[field.name] = value
    return ConfigDict(fields)


def _literal(text: str) -> Value:
    """A registered part's argument has no declared type, so it is read as Python would read it."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except ValueError, SyntaxError:
        return text


def _read_overrides(argv: list[str], own_flags: Iterable[str]) -> Fields:
    matches = (re.match(r"--?(?:no)?config\.([^=]*)", argument) for argument in argv)
    names = [match[1] for match in matches if match]
    check_field_names(names)
    texts, argv = read_some(argv, {f"config.{name}": str for name in names if is_argument(name)})
    arguments = {name.removeprefix("config."): _literal(text) for name, text in texts.items()}
    parser = flags.FlagValues()
    config_flags.DEFINE_config_dict("config", _typed(Config()), flag_values=parser, sys_argv=argv)
    fields = (f"config.{name}" for name in flatten(Config().to_dict()))
    refuse_any(parser(argv, known_only=True)[1:], [*own_flags, *fields])
    return arguments | parser["config"].override_values  # type: ignore[attr-defined]


def read_settings(argv: list[str], kinds: dict[str, type]) -> tuple[Fields, Fields]:
    """The command's own flags with `--config`, and the fields that `--config.FIELD` flags set."""
    given, others = read_some(argv, kinds | {"config": str})
    return given, _read_overrides(others, kinds)


def parse_settings(argv: list[str], kinds: dict[str, type]) -> tuple[Fields, Fields]:
    """As `read_settings`, with the file's fields too. Flags win over the file."""
    given, overrides = read_settings(argv, kinds)
    return given, (read_config_file(given["config"]) if given.get("config") else {}) | overrides
