import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    CASES,
    assert_close,
    groups,
    layer_case,
    random_choices,
    reference,
    with_gradients,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_jax import ExpertParams, apply_experts
from moe_jax.experts.apply import choose_backend
from moe_jax.experts.provider import apply_provided

pytestmark = pytest.mark.usefixtures("mosaic_on_cpu")

TOLERANCE = {"float32": 1e-5, "bfloat16": 2e-2, "float16": 3e-3}
both_backends = pytest.mark.parametrize("backend", ["xla", "cpu"])
every_kernel = pytest.mark.parametrize(
    ("backend", "dtype"),
    [*itertools.product(["xla", "cpu"], ["float32", "bfloat16"]), ("mosaic", "bfloat16")],
)


@functools.cache
def layer(backend):
    return with_gradients(functools.partial(apply_experts, backend=backend))


@every_kernel
@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients_equal_the_dense_reference(backend, dtype, name):
    case = layer_case(*CASES[name], dtype)
    y, (d_params, dx, d_gates) = result = layer(backend)(*case)
    chex.assert_type([y, dx, *d_params], dtype)
    chex.assert_shape(d_gates, case[2].shape)
    assert_close(result, reference(*case), TOLERANCE[dtype])


@pytest.mark.parametrize(("backend", "examples"), [("cpu", 30), ("xla", 6)])
def test_any_shape_and_skew(backend, examples):
    @settings(max_examples=examples)
    @given(
        shape=st.tuples(*(st.integers(1, top) for top in (300, 150, 150, 12, 4))),
        skew=st.sampled_from([0, 2, 50]),
        skipped=st.sampled_from([0, 0.3]),
    )
    def check(shape, skew, skipped):
        tokens, d_model, width, num_experts, top_k = shape
        experts = random_choices(tokens, top_k, num_experts, skew)
        experts[np.random.default_rng(1).random(experts.shape) < skipped] = -1
        case = layer_case(experts, d_model, width, num_experts)
        assert_close(layer(backend)(*case), reference(*case), 2e-5)

    check()


@every_kernel
def test_empty_experts_get_zero_gradients_whatever_they_hold(backend, dtype):
    params, *rest = layer_case(groups(3, 0, 5, 0), 8, 8, 4, dtype)
    poisoned = ExpertParams(*(w.at[1::2].set(jnp.nan) for w in params))
    result = layer(backend)(poisoned, *rest)
    assert_close(result, reference(params, *rest), TOLERANCE[dtype])
    for gradient in result[1][0]:
        np.testing.assert_array_equal(gradient[1::2], 0)


@every_kernel
def test_nan_in_skipped_rows_changes_nothing(backend, dtype):
    experts = [[0, 1], [-1, -1], [2, -1], [7, -5], [1, 2]]
    params, x, experts, gates, dy = case = layer_case(experts, 8, 8, 3, dtype)
    x, dy = x.at[1::2].set(jnp.nan), dy.at[1::2].set(jnp.nan)
    gates = np.where((experts < 0) | (experts > 2), np.nan, gates)
    assert_close(layer(backend)(params, x, experts, gates, dy), reference(*case), TOLERANCE[dtype])


@every_kernel
def test_nan_in_a_real_token_reaches_that_token_alone(backend, dtype):
    params, x, experts, gates, _ = layer_case([[0], [0], [0]], 8, 8, 1, dtype)
    y = apply_experts(params, x.at[1, 2].set(jnp.nan), experts, gates, backend)
    np.testing.assert_array_equal(jnp.isnan(y).all(1), [False, True, False])


@every_kernel
def test_no_work_gives_zeros(backend, dtype):
    for experts in (np.zeros((0, 2)), np.full((3, 2), -1)):
        case = layer_case(experts, 4, 4, 2, dtype)
        assert_close(layer(backend)(*case), reference(*case))


@both_backends
def test_saturated_activations(backend):
    params, x, *rest = layer_case(random_choices(20, 2, 3), 8, 40, 3)
    assert_close(layer(backend)(params, x * 300, *rest), reference(params, x * 300, *rest))


@both_backends
def test_other_dtypes(backend):
    case = layer_case(random_choices(20, 2, 3), 8, 8, 3, "float16")
    assert_close(layer(backend)(*case), reference(*case), TOLERANCE["float16"])
    params, x, experts, gates, dy = layer_case(random_choices(20, 2, 3), 8, 8, 3)
    mixed = params.astype(jnp.bfloat16), x, experts.astype(np.uint8), gates.astype(jnp.bfloat16)
    result, expected = layer(backend)(*mixed, dy), reference(*mixed, dy)
    assert_close((result[0], result[1][1]), (expected[0], expected[1][1]))
    assert_close(result, expected, TOLERANCE["bfloat16"])


def test_float64_is_exact_on_xla_and_refused_on_cpu():
    with jax.enable_x64():
        params, x, experts, gates, dy = layer_case(random_choices(20, 2, 3), 8, 8, 3, "float64")
        case = params, x, experts, gates.astype(np.float64), dy
        assert_close(layer("auto")(*case), reference(*case), 1e-13)
        with pytest.raises(ValueError, match="use backend='xla'"):
            apply_experts(*case[:4], backend="cpu")


def test_cpu_results_do_not_depend_on_thread_timing():
    case = layer_case(random_choices(2000, 4, 8, skew=3), 64, 64, 8)
    first = layer("cpu")(*case)
    for _ in range(10):
        chex.assert_trees_all_equal(layer("cpu")(*case), first)


def test_auto_is_the_tuned_kernel_on_cpu():
    assert choose_backend("auto", jnp.float32) == "cpu"


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, np.zeros((3, 5)), r"x must be \[T, 4\]"),
        (2, np.zeros((2, 1), int), r"must both be \[3, K\]"),
        (2, np.zeros((3, 1)), "experts must be integers"),
        (4, "gpu", "backend must be one of auto, xla, cpu"),
    ],
)
def test_bad_arguments_are_named(position, value, message):
    arguments = [*layer_case([[0], [1], [0]], 4, 6, 2)[:4], "auto"]
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        apply_experts(*arguments)


def test_weights_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"\[E, F, D\], got"):
        ExpertParams.from_weights(*[np.zeros((2, 4, 6))] * 3)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("factor", [np.nan, 1e30])
def test_the_guard_leaves_out_a_broken_expert_and_gives_the_others_norms(backend, factor):
    params, x, experts, gates, dy = layer_case(random_choices(70, 2, 4), 24, 16, 4)
    broken = params.replace(down=params.down.at[1].multiply(factor))
    y, norms = jax.jit(lambda *a: apply_provided(*a, backend, guard=True))(
        broken, x, experts, gates
    )
    assert_close(y, reference(params, x, experts, np.where(experts == 1, 0, gates), dy)[0])
    first = reference(params, x, experts[:, :1], np.ones((70, 1)), dy)[0]
    np.testing.assert_array_equal(np.isfinite(norms), experts != 1)
    is_sound = experts[:, 0] != 1
    assert_close(norms[is_sound, 0], np.linalg.norm(first, axis=1)[is_sound])
