"""An expert of any form and its gradient, written once over grouped products.

A backend sorts assignments into rows that are grouped by expert, and supplies the products.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from moe_jax.experts.forms import OUTPUT, Expert, bias_name


class ForwardGroups(Protocol):
    """Rows that each belong to one expert. Results are in at least float32."""

    def product(self, rows: jax.Array, matrix: str) -> jax.Array:
        """Each row [..., in] through its expert's matrix [out, in] of that name."""

    def bias(self, name: str) -> jax.Array:
        """Each row's expert's bias of that name, which broadcasts to the rows."""


class Groups(ForwardGroups, Protocol):
    """With what the backward pass needs too."""

    def transposed_products(self, rows: dict[str, jax.Array]) -> jax.Array:
        """The sum, over matrices by name, of its rows [..., out] through its transpose."""

    def outer_product(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """For each group, the sum over its rows of left [..., out] ⊗ right [..., in]."""

    def total(self, rows: jax.Array) -> jax.Array:
        """For each group, the sum of its rows."""


class Gradients(NamedTuple):
    weights: dict[str, jax.Array]  # By name, each with the groups on its first axis.
    rows: jax.Array
    gates: jax.Array


def forward(
    form: Expert, groups: ForwardGroups, rows: jax.Array, gates: jax.Array | int
) -> tuple[jax.Array, list[jax.Array]]:
    """gates [..., 1] · expert(rows [..., D]), and the products that the backward pass needs."""
    products = [groups.product(rows, name) for name in form.inputs]
    if form.has_biases:
        pairs = zip(products, form.inputs, strict=True)
        products = [product + groups.bias(bias_name(name)) for product, name in pairs]
    hidden = gates * form.activation(*products)
    outputs = groups.product(hidden.astype(rows.dtype), OUTPUT)
    if form.has_biases:
        outputs += gates * groups.bias(bias_name(OUTPUT))
    return outputs, [product.astype(rows.dtype) for product in products]


def backward(
    form: Expert,
    groups: Groups,
    rows: jax.Array,
    gates: jax.Array,
    products: list[jax.Array],
    d_outputs: jax.Array,
) -> Gradients:
    """A gate's gradient is taken at the hidden values, so no expert's output has to be saved."""
    hidden, pullback = jax.vjp(form.activation, *(p.astype(gates.dtype) for p in products))
    d_hidden = groups.transposed_products({OUTPUT: d_outputs})
    d_gates = jnp.sum(d_hidden * hidden, axis=-1)
    d_weights = {OUTPUT: groups.outer_product(d_outputs, (gates * hidden).astype(rows.dtype))}
    if form.has_biases:
        d_gates += jnp.sum(d_outputs * groups.bias(bias_name(OUTPUT)), axis=-1)
        d_weights[bias_name(OUTPUT)] = groups.total(gates * d_outputs)

    d_products = {}
    for name, d_product in zip(form.inputs, pullback(gates * d_hidden), strict=True):
        d_products[name] = d_product.astype(rows.dtype)
        d_weights[name] = groups.outer_product(d_products[name], rows)
        if form.has_biases:
            d_weights[bias_name(name)] = groups.total(d_product)
    return Gradients(d_weights, groups.transposed_products(d_products), d_gates)
