"""Which dtype or format each of a model's weights is held in."""

import collections
import math
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax.errors import require
from moe_jax.kernels.backends import target_platform
from moe_jax.model import Transformer
from moe_jax.parameters import ParamInfo, named_infos
from moe_jax.quantization import FORMATS, INT4, INT8, DType, Format, held_as
from moe_jax.trees import PyTree, named_leaves, with_leaves

FLOATS = ("float32", "bfloat16", "float16")
QUANTIZED = ("int8", "int4")

type DTypes = Mapping[str, DType]  # By the name of a parameter.


def dtype_name(dtype: DTypeLike) -> str:
    """Of one that a user may choose."""
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    choices = FLOATS + QUANTIZED
    require(name in choices, f"dtype must be one of {', '.join(choices)}, got {name!r}")
    return name


def is_low_precision(name: str) -> bool:
    """Whether, off the CPU, weights of this dtype or format meet bfloat16 activations."""
    return name == "bfloat16" or name in FORMATS


def main_dtype(weights: Iterable[PyTree]) -> str:
    """The name of the format that most weights are in, or without any, of the float."""
    counts: collections.Counter[tuple[bool, str]] = collections.Counter()
    for weight in weights:
        counts[isinstance(weight.dtype, Format), weight.dtype.name] += math.prod(weight.shape)
    _, name = max(counts, key=lambda key: (key[0], counts[key]), default=(False, "float32"))
    return name.replace("float64", "float32")


def dtypes_of(model: Transformer) -> DTypes:
    return {name: leaf.dtype for name, leaf in named_leaves(model).items()}


def _chosen(name: str | None, info: ParamInfo, stored: DType) -> DType:
    if name not in QUANTIZED:
        return name or stored
    if len(info.axes) - info.axes.count("expert") > 2:  # Such as a convolution's.
        return stored
    format = INT4 if name == "int4" and info.role == "expert" else INT8
    # Quantising again would only add error, unless it saves bits.
    return stored if isinstance(stored, Format) and stored.bits <= format.bits else format


def held_in(shapes: Transformer, dtype: str | None, stored: DTypes | None = None) -> Transformer:
    """The shapes of a model whose weights are in `dtype`, but for routers, norms and biases.

    `stored` is what a checkpoint has them in, and is what they stay in without a `dtype`.
    """
    infos = named_infos(shapes)
    leaves = named_leaves(shapes)
    for name, leaf in leaves.items():
        if infos[name].allows_low_precision:
            own = _chosen(dtype, infos[name], (stored or {}).get(name, leaf.dtype))
            if isinstance(own, Format) and target_platform() != "cpu":
                own = own.with_panel(1)  # XLA dequantises inside a product only along plain rows.
            leaves[name] = held_as(leaf, own)
    return with_leaves(shapes, leaves.values())
