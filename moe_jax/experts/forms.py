"""What an expert computes: which matrices and biases it has, and its activation."""

import abc
import math
from typing import ClassVar

import jax

from moe_jax.config import MoEConfig
from moe_jax.registry import EXPERTS, register_expert

OUTPUT = "down"


def bias_name(matrix: str) -> str:
    return f"{matrix}_bias"


class Expert(abc.ABC):
    """The form of a feed-forward block: y = down · activation(W₁·x, W₂·x, …).

    A subclass gives the activation. Gradients, sharding, int8 and the expert cache follow from it.
    Routed experts, shared experts and dense layers all have the same form. A form has no weights of
    its own, and any attributes that it sets must be plain values, such as numbers.

    Attributes:
        inputs: the names of the matrices [F, D] that x is multiplied by.
        has_biases: whether each matrix, `down` included, has a bias.
    """

    inputs: ClassVar[tuple[str, ...]] = ("gate", "up")
    has_biases: ClassVar[bool] = False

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

    def shapes(self, d_model: int, width: int) -> dict[str, tuple[int, ...]]:
        """Of one expert's arrays, by name: the matrices as [out, in], and then the biases."""
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(self.inputs, (width, d_model))
        shapes[OUTPUT] = (d_model, width)
        if self.has_biases:
            shapes |= {bias_name(name): shapes[name][:1] for name in self.matrices}
        return shapes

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


@register_expert("relu2")
class SquaredReLU(Expert):
    """relu(up)², without a gate (So et al., arXiv:2109.08668)."""

    inputs = ("up",)

    def activation(self, up: jax.Array) -> jax.Array:  # type: ignore[override]
        return jax.nn.relu(up) ** 2


def fused_gate(form: Expert) -> tuple[float, float] | None:
    """The slope and the cubic term of a form that the fused CPU kernel computes. Otherwise None."""
    keeps_activation = type(form).activation is SwiGLU.activation
    if isinstance(form, SwiGLU) and keeps_activation and not form.has_biases:
        return form.slope, form.cubic
    return None


def expert_form(config: MoEConfig) -> Expert:
    return EXPERTS[config.expert](**EXPERTS.arguments(config.expert, config.expert_args))
