"""Joins a hand-written forward and backward pass into a function that JAX can transform freely.

`jax.custom_vjp` would forbid forward mode. So the derivative is a linear primitive, and the
backward pass is its transpose, which is what `jax.grad` runs. Forward mode and higher derivatives
come from an equivalent function in plain JAX.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class Passes(NamedTuple):
    """One computation of an array y from a pytree of float `inputs` and of integer `indices`."""

    forward: Callable[[Any, Any, bool], tuple[jax.Array, Any]]  # inputs, indices, save -> y, saved
    backward: Callable[[Any, Any, Any, jax.Array], Any]  # inputs, indices, saved, dy -> gradients
    plain: Callable[[Any, Any], jax.Array]  # inputs, indices -> y


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def run_passes(passes: Passes, inputs: Any, indices: Any) -> jax.Array:
    return passes.forward(inputs, indices, False)[0]


@run_passes.defjvp
def _run_passes_jvp(passes: Passes, primals: Any, tangents: Any) -> Any:
    y, saved = _forward(passes, *primals)
    operands, tree = jax.tree.flatten((*primals, saved, tangents[0]))
    return y, _tangent_p.bind(*operands, passes=passes, tree=tree, result=jax.typeof(y))


def _plain_tangent(passes: Passes, inputs: Any, indices: Any, tangents: Any) -> jax.Array:
    return jax.jvp(lambda inputs: passes.plain(inputs, indices), (inputs,), (tangents,))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(passes: Passes, inputs: Any, indices: Any) -> tuple[jax.Array, Any]:
    return passes.forward(inputs, indices, True)


@_forward.defjvp
def _forward_jvp(passes: Passes, primals: Any, tangents: Any) -> Any:
    inputs, indices = primals
    y, saved = _forward(passes, inputs, indices)
    # The saved values need no tangent: the rules that would read it work from the inputs.
    unused = jax.tree.map(lambda leaf: ad.Zero(jax.typeof(leaf).to_tangent_aval()), saved)
    return (y, saved), (_plain_tangent(passes, inputs, indices, tangents[0]), _instantiate(unused))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(passes: Passes, inputs: Any, indices: Any, saved: Any, dy: jax.Array) -> Any:
    return passes.backward(inputs, indices, saved, dy)


@_backward.defjvp
def _backward_jvp(passes: Passes, primals: Any, tangents: Any) -> Any:
    def gradients(inputs: Any, dy: jax.Array) -> Any:
        return jax.vjp(lambda inputs: passes.plain(inputs, primals[1]), inputs)[1](dy)[0]

    return jax.jvp(gradients, (primals[0], primals[3]), (tangents[0], tangents[3]))


def _instantiate(tangents: Any) -> Any:
    return jax.tree.map(ad.instantiate_zeros, tangents, is_leaf=lambda t: isinstance(t, ad.Zero))


def _evaluate(*operands: Any, passes: Passes, tree: Any, result: Any) -> jax.Array:
    inputs, indices, _, tangents = tree.unflatten(operands)
    return _plain_tangent(passes, inputs, indices, tangents)


def _transpose(dy: Any, *operands: Any, passes: Passes, tree: Any, result: Any) -> list:
    inputs, indices, saved, _ = tree.unflatten(operands)
    gradients = jax.tree.leaves(_backward(passes, inputs, indices, saved, _instantiate(dy)))
    aligned = [None] * (len(operands) - len(gradients)) + gradients
    return [
        g if ad.is_undefined_primal(x) else None for x, g in zip(operands, aligned, strict=True)
    ]


def _jvp(primals: Any, tangents: Any, **static: Any) -> Any:
    evaluate = functools.partial(_evaluate, **static)
    return jax.jvp(evaluate, tuple(primals), _instantiate(tuple(tangents)))


def _batch(operands: Any, axes: Any, **static: Any) -> Any:
    def one(sliced: dict[int, jax.Array]) -> jax.Array:
        return _tangent_p.bind(*(sliced.get(i, x) for i, x in enumerate(operands)), **static)

    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    return jax.lax.map(one, mapped), 0


_tangent_p = Primitive("kernel_tangent")
_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(lambda *_, result, **__: result)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = _jvp
batching.primitive_batchers[_tangent_p] = _batch
