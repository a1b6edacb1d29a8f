"""Every JAX transform of the layer equals the same transform of a dense einsum."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, layer_case, random_choices

from moe_jax import ExpertParams, apply_experts

PARAMS, X, EXPERTS, GATES, DY = layer_case(random_choices(9, 2, 3), 4, 6, 3)


def dense(params, x, experts, gates):
    gate, up = (jnp.einsum("td,efd->etf", x, w) for w in (params.gate, params.up))
    out = jnp.einsum("etf,edf->etd", jax.nn.silu(gate) * up, params.down)
    return jnp.einsum("etd,tke,tk->td", out, jax.nn.one_hot(experts, len(out)), gates)


def scanned(f):
    def loss(weights, x):
        step = jax.checkpoint(lambda x, w: (x + f(ExpertParams.from_weights(*w), x), None))
        return jax.lax.scan(step, x, weights)[0].sum()

    return jax.grad(loss, (0, 1))(tuple(jnp.stack([w, -w / 2]) for w in PARAMS.to_weights()), X)


def squares(f):
    return lambda params, x: jnp.sum(f(params, x) ** 2)


TRANSFORMS = {
    "scan of remat": scanned,
    "jvp": lambda f: jax.jvp(f, (PARAMS, X), (PARAMS, DY)),
    "linearize": lambda f: jax.linearize(lambda x: f(PARAMS, x), X)[1](DY),
    "vmap": lambda f: jax.vmap(f, (None, 1))(PARAMS, jnp.stack([X, DY], 1)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(squares(f)), (None, 0))(PARAMS, jnp.stack([X, DY])),
    "grad of vmap": lambda f: jax.grad(squares(jax.vmap(f, (None, 0))))(PARAMS, jnp.stack([X, DY])),
    "jacrev": lambda f: jax.jacrev(f, 1)(PARAMS, X),
    "hessian": lambda f: jax.hessian(squares(f), 1)(PARAMS, X),
    "grad of grad": lambda f: jax.grad(squares(jax.grad(squares(f), 1)))(PARAMS, X),
    "jvp of jvp": lambda f: jax.jacfwd(jax.jacfwd(squares(f), 1), 1)(PARAMS, X),
}


@pytest.mark.parametrize("backend", ["xla", "cpu"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(backend, name):
    def result(layer):
        return jax.jit(
            lambda: TRANSFORMS[name](lambda p, x: layer(p, x, EXPERTS, GATES * x[:, :2]))
        )()

    assert_close(result(functools.partial(apply_experts, backend=backend)), result(dense))


@pytest.mark.parametrize("backend", ["xla", "cpu"])
def test_gradient_without_jit(backend):
    def gradient(layer):
        return jax.grad(lambda gates: layer(PARAMS, X, EXPERTS, gates).sum())(GATES)

    assert_close(gradient(functools.partial(apply_experts, backend=backend)), gradient(dense))


def test_export_takes_xla_and_names_it_for_cpu():
    def exported(backend):
        layer = jax.jit(functools.partial(apply_experts, backend=backend))
        return jax.export.export(layer)(PARAMS, X, EXPERTS, GATES)

    assert_close(exported("xla").call(PARAMS, X, EXPERTS, GATES), dense(PARAMS, X, EXPERTS, GATES))
    with pytest.raises(NotImplementedError, match="use backend='xla'"):
        exported("cpu")
