import functools
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numba
import numpy as np
import pytest
from helpers import ROOT, assert_close, layer_case, random_choices, reference, run, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from paged_cases import CASES as PAGED_CASES
from paged_cases import paged_case

from moe_jax.experts.apply import apply_experts, backend_passes, run_layer
from moe_jax.kernels.cpu import linear, scalar, team
from moe_jax.model.mixers.paged import paged_attention


def test_exp_has_float32_precision():
    x = np.linspace(-87, 88, 100_001, dtype=np.float32)
    exp = numba.njit(lambda values: np.array([scalar.exp(v) for v in values]))
    np.testing.assert_allclose(exp(x), np.exp(x.astype(np.float64)), rtol=2e-7)
    np.testing.assert_array_equal(
        exp(np.float32([-np.inf, -100, 100, np.inf, np.nan])), [0, 0, np.inf, np.inf, np.nan]
    )


def test_bfloat16_rounding_matches_ml_dtypes():
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    ties = bits & 0xFFFF0000 | 0x8000
    x = np.concatenate([bits, ties, np.uint32([0x7F800001, 0xFFFFFFFF])]).view(np.float32)

    @numba.njit
    def there_and_back(values, like):
        return np.array([scalar.widen(scalar.narrow(v, like)) for v in values])

    with np.errstate(invalid="ignore"):
        expected = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(there_and_back(x, np.zeros(0, np.uint16)), expected)


@pytest.mark.usefixtures("nan_in_new_memory")
@pytest.mark.parametrize(("threads", "tokens"), [(1, 1200), (2, 1200), (16, 1200), (16, 600)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_outputs_and_scratch_full_of_nan_are_overwritten(threads, tokens, dtype, monkeypatch):
    monkeypatch.setattr(team, "THREADS", threads)
    experts = random_choices(tokens, 2, 6, skew=4)
    experts[::7] = -1
    case = layer_case(experts, 70, 90, 7, dtype)
    layer = with_gradients(functools.partial(run_layer, backend_passes("cpu", experts.size)))
    assert_close(layer(*case), reference(*case), 1e-5 if dtype == "float32" else 2e-2)


@pytest.mark.usefixtures("nan_in_new_memory")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_dense_products_read_weights_of_any_shape_in_place(dtype):
    @settings(max_examples=20)
    @given(
        rows=st.integers(1, 20) | st.integers(250, 300),
        depth=st.integers(1, 50).map(lambda n: 16 * n) | st.integers(1, 500),
        widths=st.lists(st.integers(1, 700), min_size=1, max_size=3),
    )
    def check(rows, depth, widths):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(rows, depth)).astype("f")
        x[rows // 3] = x[rows - rows // 4 :] = 0
        weights = tuple(rng.normal(size=(n, depth)).astype(jnp.dtype(dtype)) for n in widths)
        expected = [x @ weight.astype(np.float64).T for weight in weights]
        assert_close(jax.jit(linear.products)(x, weights), expected)

    check()


def test_callers_on_many_threads_share_the_helpers():
    cases = [layer_case(random_choices(9, 3, 4, seed=i), 528, 272, 4, seed=i) for i in range(4)]

    def repeat(case):
        first, *others = (np.asarray(apply_experts(*case[:4])) for _ in range(200))
        assert_close(first, reference(*case)[0])
        return all(np.array_equal(first, other) for other in others)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, cases))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for another x86 processor")
@pytest.mark.long
def test_five_cores_with_avx2_and_no_bfloat16():
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    program = """
from helpers import *
from moe_jax import apply_experts
from moe_jax.kernels.conversion import converted
from moe_jax.kernels.cpu import linear, simd
from moe_jax.quantization import INT4, INT8
assert (simd.LANES, simd.HAS_BFLOAT16) == (8, False)
for dtype, tolerance in [("float32", 1e-5), ("bfloat16", 2e-2)]:
    for tokens, d_model, width in [(901, 44, 70), (7, 528, 272)]:
        case = layer_case(random_choices(tokens, 2, 3), d_model, width, 3, dtype)
        assert_close(with_gradients(apply_experts)(*case), reference(*case), tolerance)
for rows in (2, 40):
    x, weight = np.random.default_rng(0).normal(size=(2, rows, 96)).astype("f")
    weights = converted(weight, INT4), converted(weight, INT8)
    assert_close(linear.products(x, weights), [x @ w.astype("f").T for w in weights], 2e-2)
"""
    environment = os.environ | older | {"NUMBA_NUM_THREADS": "5"}
    result = run([sys.executable, "-c", program], env=environment, cwd=ROOT / "tests")
    assert result.returncode == 0, result.stderr


@pytest.mark.usefixtures("nan_in_new_memory")
@pytest.mark.parametrize("name", PAGED_CASES)
def test_paged_attention_with_each_tokens_pages_split_between_threads(name, monkeypatch):
    monkeypatch.setattr("moe_jax.kernels.cpu.team.THREADS", 5)
    (q, state, places), window, expected = paged_case(*PAGED_CASES[name])
    q, state = jax.tree.map(np.float32, (q, state))
    y = jax.jit(lambda *own: paged_attention(*own, window, "cpu"))(q, state, places)
    assert_close(y, expected)
