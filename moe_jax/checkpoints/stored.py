"""Which family can store a model, and the model's arrays as that family needs them."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from moe_jax.checkpoints.families import Family
from moe_jax.checkpoints.hf_config import effective_settings, from_transformers, to_transformers
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import InputError
from moe_jax.model import Transformer, model_shapes
from moe_jax.model.mixers.delta import in_other_head_order
from moe_jax.parameters import ParamInfo, named_infos
from moe_jax.registry import FAMILIES
from moe_jax.schema import Fields, Value
from moe_jax.trees import named_leaves


def _is_same(wanted: Value, got: Value) -> bool:
    """A setting that is worked out from others may come back with other last digits."""
    are_floats = isinstance(wanted, float) and isinstance(got, float)
    return math.isclose(wanted, got, rel_tol=1e-9) if are_floats else wanted == got


def _misfits(theirs: Fields, wanted: Fields) -> list[str]:
    """The settings that a config.json does not read back as."""
    try:
        got = effective_settings(*from_transformers(theirs)[1:])
    except InputError:
        return [f"{key}={value}" for key, value in wanted.items()]
    return [f"{key}={value}" for key, value in wanted.items() if not _is_same(value, got.get(key))]


def choose_family(
    model: ModelConfig, moe: MoEConfig, preferred: str | None = None, for_gguf: bool = False
) -> tuple[Family, Fields]:
    """A family and its config.json, which reads back as the same model."""
    # A subclass may compute what its parent's architecture in llama.cpp does not.
    families = {
        name: kind()
        for name, kind in FAMILIES.entries().items()
        if not for_gguf or "gguf" in vars(kind)
    }
    has_experts = bool(model.moe_layers)
    misfits = {}
    for name in sorted(
        families, key=lambda name: (families[name].has_experts != has_experts, name != preferred)
    ):
        family = families[name]
        stored = family.stored_config(moe)
        theirs = to_transformers(name, model, stored)
        wanted = effective_settings(model, stored)
        misfits[name] = _misfits(theirs, wanted)
        if for_gguf and family.gguf:
            misfits[name] += [own for own in family.gguf.lacks(wanted) if own not in misfits[name]]
        if not misfits[name]:
            return family, theirs
    library = "llama.cpp" if for_gguf else "transformers"
    nearest = min(misfits, key=lambda name: len(misfits[name]))
    lacks = misfits[nearest]
    everywhere = [setting for setting in lacks if all(setting in own for own in misfits.values())]
    if everywhere:
        raise InputError(f"no family of {library} can express {', '.join(everywhere)}")
    raise InputError(
        f"no family of {library} can express all of this model's settings together; "
        f"the nearest, {nearest}, lacks {', '.join(lacks)}"
    )


def stored_arrays(
    model: Transformer, family: Family, tiled_heads: bool = False
) -> Iterator[tuple[str, ParamInfo, np.ndarray]]:
    """Each parameter that the family has, by our name and in our layout. Any DeltaNet has its value
    heads in that order."""
    ours = named_leaves(model)
    moe = dataclasses.replace(family.stored_config(model.moe), learn_noise=False)
    shapes = model_shapes(model.config, moe)
    infos = named_infos(shapes)
    for parameter, shape in named_leaves(shapes).items():
        if parameter in ours:
            array = np.asarray(ours[parameter])
        else:
            array = np.zeros(shape.shape, model.embedding.dtype)
        if tiled_heads != model.config.delta.tiled_heads and ".mixer." in parameter:
            array = in_other_head_order(
                parameter.rpartition(".mixer.")[2], array, model.config.delta
            )
        yield parameter, infos[parameter], family.stored_array(parameter, array, model.moe)
