"""In what a model in memory differs from the one that its config builds."""

import dataclasses
import types

import jax
from flax import nnx

from moe_jax.errors import InputError, require
from moe_jax.experts import Expert
from moe_jax.model.transformer import Transformer, model_shapes
from moe_jax.trees import named_leaves

_OF_FLAX = ("_pytree__", "_object__")
# Records, counts, the expert cache and training take these from the model, and not from a layer.
_ALIKE_IN_ALL_LAYERS = (
    *("num_experts", "top_k", "d_expert", "expert", "expert_args"),
    *("balance_weight", "z_weight", "noise_std", "noise_decay"),
)


def _settings(name: str, value: object) -> dict[str, object]:
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return {name: value}
    found: dict[str, object] = {name: type(value)}
    for field in dataclasses.fields(value):
        found |= _settings(f"{name}.{field.name}", getattr(value, field.name))
    return found


def _description(model: Transformer) -> dict[str, object]:
    """By path: each module's class and settings, and each array's shape."""
    found: dict[str, object] = {}
    for path, module in nnx.iter_modules(model):
        name = ".".join(map(str, ("model", *path)))
        found[name] = type(module)
        for attribute, value in vars(module).items():
            is_setting = not isinstance(value, nnx.Module | nnx.Variable | jax.Array)
            if is_setting and not attribute.startswith(_OF_FLAX):
                found |= _settings(f"{name}.{attribute}", value)
    for name, leaf in named_leaves(model).items():
        found[f"model.{name}"] = leaf.shape
    return found


def _in_words(name: str, value: object) -> str:
    if isinstance(value, type):
        return f"{name} is a {value.__name__}"
    has_no_address = " at 0x" not in repr(value)  # Which would differ from process to process.
    if isinstance(value, bool | int | float | str | tuple | dict | Expert) and has_no_address:
        return f"{name} is {value!r}"
    if isinstance(value, types.FunctionType):
        return f"{name} is {value.__name__}"
    return f"{name} has been changed"


def changes_from_config(model: Transformer) -> list[str]:
    """In words, such as "model.blocks.1.ffn is a Doubled". Empty if its config describes it."""
    own = _description(model)
    built = _description(model_shapes(model.config, model.moe))
    missing = object()
    differing = [name for name in own | built if own.get(name, missing) != built.get(name, missing)]
    return [_in_words(name, own.get(name)) for name in differing]


def require_alike_layers(model: Transformer) -> None:
    for number, layer in model.moe_layers.items():
        for name in _ALIKE_IN_ALL_LAYERS:
            require(
                getattr(layer.config, name) == getattr(model.moe, name),
                f"layer {number} has another {name} than model.moe; all layers must agree in it",
            )


def require_as_configured(model: Transformer, job: str) -> None:
    """Refuses a model that its config does not describe, for a job that goes by that config."""
    if changes := changes_from_config(model):
        raise InputError(f"{changes[0]}, and {job} takes only a model that its config describes")
