"""The weights of feed-forward blocks of any expert form: one dense block, or a layer's experts."""

import dataclasses
from typing import TYPE_CHECKING

import jax
from flax import nnx

from moe_jax.experts import Expert, ExpertParams
from moe_jax.experts.forms import OUTPUT, bias_name
from moe_jax.experts.low_rank import LowRank
from moe_jax.experts.provider import Provider, Spread
from moe_jax.model.adapted import Adapted, without_adapter
from moe_jax.model.layers import add_bias, linear, random_param, zero_param
from moe_jax.parameters import Role
from moe_jax.trees import Leaf


class _Weights(nnx.Module):
    """Has a parameter for each of a form's arrays, such as `gate`, `up` and `down`."""

    def __init__(
        self, form: Expert, d_model: int, width: int, count: int | None, rngs: nnx.Rngs
    ) -> None:
        self.form = form
        role: Role = "dense" if count is None else "expert"
        every_axes = form.axes
        for name, shape in form.shapes(d_model, width).items():
            axes = every_axes[name]
            if count is not None:
                shape = (count, *shape)
                axes = ("expert", *axes)
            if name in form.biases:
                setattr(self, name, zero_param(shape, role, axes))
            else:
                setattr(self, name, random_param(rngs, shape, role, axes))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> nnx.Param: ...


class FeedForward(_Weights):
    """A dense block, which every token passes through."""

    def __init__(
        self, form: Expert, d_model: int, width: int, backend: str, *, rngs: nnx.Rngs
    ) -> None:
        super().__init__(form, d_model, width, None, rngs)
        self.backend = backend

    def _project(self, x: jax.Array, names: tuple[str, ...]) -> list[jax.Array]:
        products = linear(x, *(getattr(self, name) for name in names), backend=self.backend)
        biases = (getattr(self, bias_name(name), None) for name in names)
        return list(map(add_bias, products, biases, strict=True))

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = self.form.activation(*self._project(x, self.form.inputs))
        return self._project(hidden, (OUTPUT,))[0]


class Experts(_Weights):
    """A layer's routed experts, stacked on the first axis.

    Attributes:
        slots: if they are spread over a mesh for inference, each one's place in the stacks on each
            device, [E, devices], or -1.
    """

    slots: nnx.Variable | None = None

    @property
    def provider(self) -> Provider:
        return self.params if self.slots is None else Spread(self.params)

    def spread(self, stacks: ExpertParams, slots: Leaf) -> None:
        """Takes stacks whose first axis is split over all devices of a mesh."""
        for name, stack in stacks.arrays.items():
            info = dataclasses.replace(getattr(self, name).info, is_spread=True)
            setattr(self, name, nnx.Param(stack, info=info))
        self.slots = nnx.data(nnx.Variable(slots))

    @property
    def params(self) -> ExpertParams:
        names = (*self.form.matrices, *self.form.biases)
        weights = (without_adapter(getattr(self, name)) for name in names)
        return ExpertParams(*(weight.get_raw_value() for weight in weights), form=self.form)

    @property
    def adapters(self) -> dict[str, LowRank]:
        """By name, what LoRA adds to the matrices of `params`."""
        matrices = {name: getattr(self, name) for name in self.form.matrices}
        return {name: own.low_rank for name, own in matrices.items() if isinstance(own, Adapted)}

    def set_params(self, params: ExpertParams) -> None:
        for name, array in params.arrays.items():
            getattr(self, name).set_value(array)
