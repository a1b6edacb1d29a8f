"""What an expert computes: which matrices and biases it has, and its activation."""

import abc
import functools
import inspect
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.config import MoEConfig
from moe_jax.errors import InputError, require
from moe_jax.parameters import Axis
from moe_jax.registry import EXPERTS, register_expert

OUTPUT = "down"


def bias_name(matrix: str) -> str:
    return f"{matrix}_bias"


class Expert(abc.ABC):
    """The form of a feed-forward block: y = down · activation(W₁·x, W₂·x, …).

    A subclass gives the activation. Gradients, sharding, quantisation and caching follow from it.
    Routed experts, shared experts and dense layers all have the same form. A form has no weights of
    its own, and any attributes that it sets must be plain values, such as numbers.

    Attributes:
        inputs: the names of the matrices [F, D] that x is multiplied by. The default is
            `("gate", "up")`.
        has_biases: whether each matrix, `down` included, has a bias. The default is False.
        flippable: matrices whose hidden units can all change sign together without changing the
            output. Merging experts uses that freedom. The default is none.
    """

    inputs: ClassVar[tuple[str, ...]] = ("gate", "up")
    has_biases: ClassVar[bool] = False
    flippable: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def activation(self, *products: jax.Array) -> jax.Array:
        """The hidden values [..., F], from one product [..., F] for each of `inputs`.

        It must treat each of the F units on its own, since a mesh may split them.
        """

    @property
    def matrices(self) -> tuple[str, ...]:
        return (*self.inputs, OUTPUT)

    @property
    def biases(self) -> tuple[str, ...]:
        return tuple(map(bias_name, self.matrices)) if self.has_biases else ()

    @property
    def axes(self) -> dict[str, tuple[Axis, ...]]:
        """The logical axes of one expert's arrays: the matrices as [out, in], then the biases."""
        axes: dict[str, tuple[Axis, ...]] = dict.fromkeys(self.inputs, ("hidden", "embed"))
        axes[OUTPUT] = ("embed", "hidden")
        if self.has_biases:
            axes |= {bias_name(name): axes[name][:1] for name in self.matrices}
        return axes

    def shapes(self, d_model: int, width: int) -> dict[str, tuple[int, ...]]:
        """The shapes of those arrays."""
        sizes: dict[Axis, int] = {"embed": d_model, "hidden": width}
        return {name: tuple(sizes[axis] for axis in axes) for name, axes in self.axes.items()}

    # A form is a static part of compiled programs, so equal forms must compare equal.
    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


@register_expert("swiglu")
class SwiGLU(Expert):
    """silu(gate) · up (Shazeer, arXiv:2002.05202)."""

    flippable = ("up", OUTPUT)

    # The gate g is multiplied by sigmoid(slope · g + cubic · g³), which the CPU kernel fuses.
    slope: float = 1.0
    cubic: float = 0.0

    def activation(self, gate: jax.Array, up: jax.Array) -> jax.Array:  # type: ignore[override]
        steepness = self.slope + self.cubic * gate * gate if self.cubic else self.slope
        return gate * jax.nn.sigmoid(steepness * gate) * up


@register_expert("geglu")
class GeGLU(SwiGLU):
    """gelu(gate) · up, with GELU in its tanh approximation."""

    slope = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * slope


@register_expert("clamped_swiglu")
class ClampedSwiGLU(Expert):
    """g · sigmoid(slope · g) · (u + 1), where g is at most `limit`, and u is within ±`limit`.

    It has biases. This is gpt-oss's expert (OpenAI, arXiv:2508.10925).
    """

    has_biases = True

    def __init__(self, slope: float = 1.702, limit: float = 7.0) -> None:
        self.slope = slope
        self.limit = limit

    def activation(self, gate: jax.Array, up: jax.Array) -> jax.Array:  # type: ignore[override]
        gate = jnp.minimum(gate, self.limit)
        return (
            gate * jax.nn.sigmoid(self.slope * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)
        )


@register_expert("relu2")
class SquaredReLU(Expert):
    """relu(up)², without a gate (So et al., arXiv:2109.08668)."""

    inputs = ("up",)

    def activation(self, up: jax.Array) -> jax.Array:  # type: ignore[override]
        return jax.nn.relu(up) ** 2


class GateCurve(NamedTuple):
    """g · sigmoid(slope · g + cubic · g³) · (u + shift), after g and ±u are cut off at `limit`."""

    slope: float
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


def gate_curve(form: Expert) -> GateCurve | None:
    """The activation of a form that the CPU kernel can run forward. Otherwise None."""
    activation = type(form).activation
    if isinstance(form, SwiGLU) and activation is SwiGLU.activation:
        return GateCurve(form.slope, form.cubic)
    if isinstance(form, ClampedSwiGLU) and activation is ClampedSwiGLU.activation:
        return GateCurve(form.slope, limit=form.limit, shift=1.0)
    return None


def is_fully_fused(form: Expert) -> bool:
    """Whether the CPU's backward kernel and Mosaic's fused product compute it too."""
    return isinstance(form, SwiGLU) and gate_curve(form) is not None and not form.has_biases


@functools.cache
def _check(form: Expert) -> None:
    name = type(form).__name__
    require(isinstance(form.inputs, tuple), f'{name}.inputs must be a tuple, such as ("up",)')
    try:
        inspect.signature(form.activation).bind(*form.inputs)
    except TypeError:
        wanted = f"{name}.activation must take a product for each of its inputs, {form.inputs}"
        raise InputError(wanted) from None
    products = np.random.default_rng(0).standard_normal((len(form.inputs), 4, 8), np.float32)
    with jax.ensure_compile_time_eval():
        whole = np.asarray(form.activation(*map(jnp.asarray, products)))
        half = np.asarray(form.activation(*map(jnp.asarray, products[..., :4])))
    require(
        half.shape == (4, 4) and np.allclose(whole[:, :4], half, atol=1e-5, equal_nan=True),
        f"{name}.activation must treat each hidden unit on its own, since a mesh may split them",
    )


def expert_form(config: MoEConfig) -> Expert:
    form = EXPERTS[config.expert](**EXPERTS.arguments(config.expert, config.expert_args))
    if type(form) not in (SwiGLU, GeGLU, ClampedSwiGLU, SquaredReLU):
        _check(form)
    return form
