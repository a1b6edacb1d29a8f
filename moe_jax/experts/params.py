"""The weights of a layer's experts. E experts, model width D, hidden width F."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import serialization
from jax.typing import ArrayLike, DTypeLike

from moe_jax.experts.forms import OUTPUT, Expert, SwiGLU
from moe_jax.quantization import is_quantized
from moe_jax.trees import PyTree

_SWIGLU = SwiGLU()


@jax.tree_util.register_pytree_with_keys_class
class ExpertParams:
    """A pytree of experts' weights. By default, expert e is down[e]·(silu(gate[e]·x) ⊙ up[e]·x).

    Each matrix is [out, in], as in published checkpoints, so that it can be used as it lies there.
    So `gate` and `up` are [E, F, D], and `down` is [E, D, F]. Iterating gives the arrays in order.

    Args:
        *arrays: the form's matrices and then its biases, each with the experts on its first axis.
        form: what an expert computes.
        **named: those arrays by name instead.
    """

    def __init__(self, *arrays: PyTree, form: Expert = _SWIGLU, **named: PyTree) -> None:
        names = (*form.matrices, *form.biases)
        given = dict(zip(names, arrays, strict=False)) | named
        if len(arrays) + len(named) != len(names) or given.keys() != set(names):
            raise TypeError(f"experts of the form {form} have the arrays {', '.join(names)}")
        self.form = form
        self.arrays: dict[str, jax.Array] = {name: given[name] for name in names}

    @classmethod
    def from_weights(cls, w_gate: ArrayLike, w_up: ArrayLike, w_down: ArrayLike) -> Self:
        """SwiGLU experts from weights [E, D, F], [E, D, F] and [E, F, D], which it transposes."""
        weights = [jnp.asarray(weight) for weight in (w_gate, w_up, w_down)]
        cls(*weights).check("[E, D, F], [E, D, F] and [E, F, D]")
        return cls(*(weight.mT for weight in weights))

    def to_weights(self) -> tuple[jax.Array, ...]:
        """The arguments of `from_weights`."""
        self.check()
        return tuple(matrix.mT for matrix in self.matrices)

    def __getattr__(self, name: str) -> jax.Array:
        try:
            return vars(self)["arrays"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.arrays.values())

    @property
    def is_quantized(self) -> bool:
        return any(map(is_quantized, self.matrices))

    def __repr__(self) -> str:
        return f"ExpertParams(form={self.form}, **{self.arrays})"

    @property
    def matrices(self) -> list[jax.Array]:
        return [self.arrays[name] for name in self.form.matrices]

    @property
    def shape(self) -> tuple[int, int, int]:
        """E, F and D."""
        first, *_, down = self.matrices
        return len(down), first.shape[1], down.shape[1]

    @property
    def matrix_dtype(self) -> jnp.dtype:
        return jnp.result_type(*self.matrices)

    def check(self, layout: str = "[E, F, D], and for down [E, D, F]") -> None:
        """Raises ValueError unless the arrays are floats of matching shapes."""
        shapes = {name: array.shape for name, array in self.arrays.items()}
        fits = len(shapes[OUTPUT]) == 3 and 0 not in shapes[OUTPUT]
        if fits:
            count, d_model, width = shapes[OUTPUT]
            wanted = self.form.shapes(d_model, width)
            fits = all(shapes[name] == (count, *wanted[name]) for name in shapes)
        if not fits:
            raise ValueError(f"expert weights must be {layout}, got {shapes}")
        for array in self:
            if is_quantized(array) or not jnp.issubdtype(array.dtype, jnp.floating):
                raise ValueError(f"expert weights must be floats, got {array.dtype}")

    def astype(self, dtype: DTypeLike) -> Self:
        """With its matrices in `dtype`. Biases stay as they are."""
        return self.replace(
            **{name: self.arrays[name].astype(dtype) for name in self.form.matrices}
        )

    def replace(self, **arrays: PyTree) -> Self:
        """With some arrays changed, by name."""
        return type(self)(form=self.form, **self.arrays | arrays)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, jax.Array]], Expert]:
        return [(jax.tree_util.GetAttrKey(k), v) for k, v in self.arrays.items()], self.form

    @classmethod
    def tree_unflatten(cls, form: Expert, arrays: Iterable[PyTree]) -> Self:
        return cls(*arrays, form=form)


serialization.register_serialization_state(
    ExpertParams, lambda params: dict(params.arrays), lambda params, state: params.replace(**state)
)


class Inputs(NamedTuple):
    """What the expert layer is differentiated by. Its gradients have the same structure."""

    params: ExpertParams
    x: jax.Array  # [T, D], in the weights' dtype, or in float32 beside 16-bit weights
    gates: jax.Array  # [T, K], at least float32
