"""Routers, balance losses, expert forms and families by name. Ours are registered as a user's are.

This module imports no JAX, so registering costs nothing.
"""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from moe_jax.config import MoEConfig
from moe_jax.errors import InputError, require
from moe_jax.schema import Arguments

if TYPE_CHECKING:
    import jax

    from moe_jax.checkpoints.families import Family
    from moe_jax.experts import Expert
    from moe_jax.model import Router


_STORABLE = (bool, int, float, str, tuple, type(None))


def _parameters(part: Callable[..., object]) -> list[inspect.Parameter]:
    if not isinstance(part, type):
        return list(inspect.signature(part).parameters.values())
    # An NNX module's own signature is that of its metaclass.
    constructor = inspect.getattr_static(part, "__init__")
    return _parameters(constructor)[1:] if inspect.isfunction(constructor) else []


class Registry[Entry: Callable[..., object]]:
    """One kind of part, by name.

    Args:
        kind: what the parts are called in messages.
        home: the module that registers the built-in ones.
        own_parameters: how many leading parameters of a part are not the user's arguments.
    """

    def __init__(self, kind: str, home: str, own_parameters: int = 0) -> None:
        self._kind = kind
        self._home = home
        self._own_parameters = own_parameters
        self._entries: dict[str, Entry] = {}

    def register(self, name: str) -> Callable[[Entry], Entry]:
        require(isinstance(name, str), f'register a {self._kind} with a name, as in ("mine")')

        def add(entry: Entry) -> Entry:
            if not str(entry.__module__).startswith("moe_jax."):  # It is None under `exec`.
                importlib.import_module(self._home)
            # A notebook cell or a config file that runs again replaces its own entry.
            taken = self._entries.get(name, entry)
            require(
                taken.__qualname__ == entry.__qualname__
                and (taken is entry or not taken.__module__.startswith("moe_jax.")),
                f"the {self._kind} {name!r} is already {taken.__module__}.{taken.__qualname__}",
            )
            self._entries[name] = entry
            return entry

        return add

    def entries(self) -> dict[str, Entry]:
        """The built-in ones come first."""
        importlib.import_module(self._home)
        return self._entries

    def __getitem__(self, name: str) -> Entry:
        entries = self.entries()
        if name not in entries:
            raise InputError(
                f"the {self._kind} {name!r} is not registered; the known ones are "
                f"{', '.join(entries)}. Give the file that registers it as --plugin=FILE, "
                "or import that file in Python"
            )
        return entries[name]

    def arguments(self, name: str, given: Mapping[str, object]) -> Arguments:
        """`given`, checked against the part's parameters, and with the defaults of the others."""
        every = _parameters(self[name])[self._own_parameters :]
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in every)
        defaults = {
            parameter.name: parameter.default
            for parameter in every
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            and parameter.name != "rngs"
        }
        part = f"the {self._kind} {name!r}"
        for key, value in given.items():
            known = ", ".join(defaults) or "none"
            require(key in defaults or takes_any, f"{part} has no argument {key}; it takes {known}")
            default = defaults.get(key)
            require(
                not (isinstance(value, str | tuple) and isinstance(default, int | float)),
                f"{part} takes a value like {default!r} for {key}, not {value!r}",
            )
        for key, default in defaults.items():
            require(key in given or default is not inspect.Parameter.empty, f"{part} needs {key}")
        storable = {key: value for key, value in defaults.items() if isinstance(value, _STORABLE)}
        return Arguments(storable | dict(given))


ROUTERS: Registry[type[Router]] = Registry("router", "moe_jax.model.router", 1)
BALANCE_LOSSES: Registry[Callable[..., jax.Array]] = Registry(
    "balance loss", "moe_jax.routing.losses", 1
)
EXPERTS: Registry[type[Expert]] = Registry("expert form", "moe_jax.experts.forms")
FAMILIES: Registry[type[Family]] = Registry("family", "moe_jax.checkpoints.families")


def register_router(name: str) -> Callable[[type[Router]], type[Router]]:
    """A decorator that makes a subclass of `Router` available as `moe.router=name`.

    The class is called as `cls(config, rngs=rngs, **config.router_args)`.
    """
    return ROUTERS.register(name)


def register_balance_loss(
    name: str,
) -> Callable[[Callable[..., jax.Array]], Callable[..., jax.Array]]:
    """A decorator that makes a function available as `moe.balance_loss=name`.

    It is called as `function(decision, **config.balance_args)` with one layer's `Decision`, and
    returns a scalar. Training multiplies that by `moe.balance_weight`.
    """
    return BALANCE_LOSSES.register(name)


def register_expert(name: str) -> Callable[[type[Expert]], type[Expert]]:
    """A decorator that makes a subclass of `Expert` available as `moe.expert=name`.

    The class is called as `cls(**config.expert_args)`.
    """
    return EXPERTS.register(name)


def register_family(model_type: str) -> Callable[[type[Family]], type[Family]]:
    """A decorator that has a subclass of `Family` read and write checkpoints of `model_type`."""
    return FAMILIES.register(model_type)


def with_default_arguments(config: MoEConfig) -> MoEConfig:
    """With every argument of its parts spelled out, so that a stored config stays true when a
    default in the user's code changes. Refuses a part that is not registered."""
    return dataclasses.replace(
        config,
        router_args=ROUTERS.arguments(config.router, config.router_args),
        balance_args=BALANCE_LOSSES.arguments(config.balance_loss, config.balance_args),
        expert_args=EXPERTS.arguments(config.expert, config.expert_args),
    )
