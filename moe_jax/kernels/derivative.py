"""Joins a hand-written forward and backward pass into a function that JAX can transform freely.

`jax.custom_vjp` would forbid forward mode. So the derivative is a linear primitive, and the
backward pass is its transpose, which is what `jax.grad` runs. Forward mode and higher derivatives
come from an equivalent function in plain JAX.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from moe_jax.trees import PyTree


class Passes(NamedTuple):
    """One computation of an array y from a pytree of float `inputs` and of integer `indices`.

    Attributes:
        forward: (inputs, indices, save) -> (y, saved)
        backward: (inputs, indices, saved, dy) -> gradients
        plain: (inputs, indices) -> y
    """

    forward: Callable[[PyTree, PyTree, bool], tuple[jax.Array, PyTree]]
    backward: Callable[[PyTree, PyTree, PyTree, jax.Array], PyTree]
    plain: Callable[[PyTree, PyTree], jax.Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def run_passes(passes: Passes, inputs: PyTree, indices: PyTree) -> jax.Array:
    return passes.forward(inputs, indices, False)[0]


@run_passes.defjvp
def _run_passes_jvp(passes: Passes, primals: PyTree, tangents: PyTree) -> PyTree:
    y, saved = _forward(passes, *primals)
    operands, tree = jax.tree.flatten((*primals, saved, tangents[0]))
    return y, _tangent_p.bind(*operands, passes=passes, tree=tree, result=jax.typeof(y))


def _plain_tangent(passes: Passes, inputs: PyTree, indices: PyTree, tangents: PyTree) -> jax.Array:
    return jax.jvp(lambda inputs: passes.plain(inputs, indices), (inputs,), (tangents,))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(passes: Passes, inputs: PyTree, indices: PyTree) -> tuple[jax.Array, PyTree]:
    return passes.forward(inputs, indices, True)


@_forward.defjvp
def _forward_jvp(passes: Passes, primals: PyTree, tangents: PyTree) -> PyTree:
    inputs, indices = primals
    y, saved = _forward(passes, inputs, indices)
    # The saved values need no tangent: the rules that would read it work from the inputs.
    unused = jax.tree.map(lambda leaf: ad.Zero(jax.typeof(leaf).to_tangent_aval()), saved)
    return (y, saved), (_plain_tangent(passes, inputs, indices, tangents[0]), _instantiate(unused))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(
    passes: Passes, inputs: PyTree, indices: PyTree, saved: PyTree, dy: jax.Array
) -> PyTree:
    return passes.backward(inputs, indices, saved, dy)


@_backward.defjvp
def _backward_jvp(passes: Passes, primals: PyTree, tangents: PyTree) -> PyTree:
    def gradients(inputs: PyTree, dy: jax.Array) -> PyTree:
        return jax.vjp(lambda inputs: passes.plain(inputs, primals[1]), inputs)[1](dy)[0]

    return jax.jvp(gradients, (primals[0], primals[3]), (tangents[0], tangents[3]))


def _instantiate(tangents: PyTree) -> PyTree:
    return jax.tree.map(ad.instantiate_zeros, tangents, is_leaf=lambda t: isinstance(t, ad.Zero))


def _evaluate(
    *operands: PyTree, passes: Passes, tree: PyTreeDef, result: jax.core.ShapedArray
) -> jax.Array:
    inputs, indices, _, tangents = tree.unflatten(operands)
    return _plain_tangent(passes, inputs, indices, tangents)


def _transpose(
    dy: PyTree, *operands: PyTree, passes: Passes, tree: PyTreeDef, result: jax.core.ShapedArray
) -> list:
    inputs, indices, saved, _ = tree.unflatten(operands)
    gradients = jax.tree.leaves(_backward(passes, inputs, indices, saved, _instantiate(dy)))
    aligned = [None] * (len(operands) - len(gradients)) + gradients
    return [
        g if ad.is_undefined_primal(x) else None for x, g in zip(operands, aligned, strict=True)
    ]


def _jvp(primals: PyTree, tangents: PyTree, **static: PyTree) -> PyTree:
    evaluate = functools.partial(_evaluate, **static)
    return jax.jvp(evaluate, tuple(primals), _instantiate(tuple(tangents)))


def _batch(operands: PyTree, axes: PyTree, **static: PyTree) -> PyTree:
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
