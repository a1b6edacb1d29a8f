"""Runs the user's own Python files: config files and plugins. Each may import those beside it."""

import contextlib
import importlib.util
import json
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path

from moe_jax.errors import InputError, first_line, require
from moe_jax.schema import Value


@contextlib.contextmanager
def _running(path: str, flag: str) -> Iterator[Path]:
    file = Path(path).expanduser().absolute()
    require(file.is_file(), f"{flag} {path} is not a file")
    sys.path.append(str(file.parent))
    try:
        yield file
    except Exception as error:  # It is the user's own code, and may raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        where = path + "".join(lines[-1:])
        raise InputError(f"{where}: {type(error).__name__}: {first_line(error)}") from None
    finally:
        sys.path.remove(str(file.parent))


def call_config_file(path: str, function: str) -> Mapping[str, Value]:
    """What a function of a Python file returns, or that part of a run's `config.json`."""
    with _running(path, "--config") as file:
        if file.name == "config.json":
            values = json.loads(file.read_bytes()).get(function.removeprefix("get_"))
        else:
            values = runpy.run_path(str(file)).get(function, lambda: None)()
    require(
        hasattr(values, "items"),
        f"{path} must be Python with a {function}() that returns a dict or ConfigDict",
    )
    return values


def import_plugin(path: str) -> None:
    """Its module gets a name of its own, so that a file called `random.py` hides no other."""
    with _running(path, "--plugin") as file:
        spec = importlib.util.spec_from_file_location(f"moe_jax_plugin_{file.stem}", file)
        if spec is None or spec.loader is None:
            raise ValueError("a plugin must be a .py file")
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
