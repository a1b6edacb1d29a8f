import jax
import numpy as np
import pytest
from formats import random_weight
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_jax.kernels.conversion import converted
from moe_jax.kernels.products import einsum, sum_of_products
from moe_jax.quantization import FORMATS, INT4, INT8, held_as
from moe_jax.trees import shapes_of


@pytest.mark.parametrize("name", FORMATS)
def test_weights_equal_those_of_the_formats_own_library_in_both_layouts(name):
    weight, values = random_weight(name, (21, 512))
    assert jax.tree.leaves(shapes_of(weight)) == jax.tree.leaves(held_as(values, weight.dtype))
    np.testing.assert_array_equal(converted(weight, np.float32), values)
    in_rows = weight.with_panel(1)
    np.testing.assert_array_equal(converted(in_rows, np.float32), values)
    np.testing.assert_array_equal(in_rows.with_panel(16).codes[0], weight.codes[0])
    numbers = np.array([[20, 0, 17]])
    np.testing.assert_array_equal(converted(weight.rows(numbers), "f")[:, :, 0], values[numbers])


@pytest.mark.parametrize("name", ["int8", "int4", "q6_k", "fp8", "iq4_xs"])
def test_plain_products_match_float64(name):
    tokens = 3
    weight, values = random_weight(name, (21, 256))
    weight = weight.with_panel(1)
    x = np.random.default_rng(0).normal(size=(tokens, 256)).astype("f")
    expected = x @ np.float64(values).T
    assert_close(jax.jit(einsum, static_argnums=0)("ti,oi->to", x, weight), expected)
    stack = jax.tree.map(lambda array: np.stack([np.zeros_like(array), array]), weight)
    assert_close(jax.jit(sum_of_products)(x, stack, np.ones(tokens, int)), expected)


def test_int4_has_less_error_than_rounding_between_each_groups_ends():
    values = np.random.default_rng(0).normal(size=(64, 1024)).astype("f")
    groups = values.reshape(-1, 32)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, 1, keepdims=True) / 15
    plain = np.rint((groups - low) / step) * step + low
    error = np.mean((converted(converted(values, INT4), "f") - values) ** 2)
    assert error < 0.85 * np.mean((plain - groups) ** 2)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sampled_from([(1, 1), (17, 45), (3, 600)]), st.integers(-3, 4), st.floats(-3, 3))
def test_any_size_and_mean_of_weights_is_kept(shape, exponent, mean):
    values = np.random.default_rng(0).normal(mean, 1, shape).astype("f") * 10.0**exponent
    for format, tolerance in [(INT8, 0.004), (INT4, 0.08)]:
        assert_close(converted(converted(values, format), "f"), values, tolerance)


def test_an_outlier_leaves_the_other_groups_of_its_block_usable():
    values = np.random.default_rng(0).normal(size=(16, 256)).astype("f")
    values[:, 0] = 1000
    errors = converted(converted(values, INT4), "f") - values
    assert errors[:, 32:].std() < 0.2
    assert abs(errors[:, 32:].mean()) < 0.05
