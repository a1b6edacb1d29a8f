"""In what a model in memory differs from the one that its config builds."""

import types

import jax
from flax import nnx

from moe_jax.errors import InputError
from moe_jax.model.transformer import Transformer, model_shapes
from moe_jax.quantization.int8 import held_as, is_int8
from moe_jax.trees import named_leaves


def _description(model: Transformer) -> dict[str, object]:
    """By path: each module's class and settings, and each array's shape."""
    found: dict[str, object] = {}
    for path, module in nnx.iter_modules(model):
        name = ".".join(map(str, ("model", *path)))
        found[name] = type(module)
        for attribute, value in vars(module).items():
            is_private = attribute.startswith("_")
            if not (is_private or isinstance(value, nnx.Module | nnx.Variable | jax.Array)):
                found[f"{name}.{attribute}"] = value
    for name, leaf in named_leaves(model).items():
        found[f"model.{name}"] = held_as(leaf, "float32").shape if is_int8(leaf) else leaf.shape
    return found


def _in_words(name: str, value: object) -> str:
    if isinstance(value, type):
        return f"{name} is a {value.__name__}"
    if isinstance(value, bool | int | float | str):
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


def require_as_configured(model: Transformer, job: str) -> None:
    """Refuses a model that its config does not describe, for a job that goes by that config."""
    if changes := changes_from_config(model):
        raise InputError(f"{changes[0]}, and {job} takes only a model that its config describes")
