import os
import platform
import sys

import ml_dtypes
import numba
import numpy as np
import pytest
from helpers import ROOT, assert_close, layer_case, random_choices, reference, run

from moe_jax.kernels import runtime, scalar, swiglu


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


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_outputs_and_scratch_full_of_nan_are_overwritten(threads, monkeypatch):
    def nans(*shape):
        return np.full(shape, np.nan, np.float32)

    def poisoned(shape, dtype):
        array = np.zeros(shape, dtype)
        array.view(np.uint8).fill(0xFF)
        return array

    experts = random_choices(1200, 2, 6, skew=4)
    experts[::7] = -1
    case = layer_case(experts, 70, 90, 7)
    weights = tuple(np.asarray(w) for w in case[0])
    x, experts, gates, dy = map(np.asarray, case[1:])
    y, saved, rows = nans(*x.shape), nans(experts.size, 2, 90), nans(experts.size, 70)
    gradients = tuple(nans(*w.shape) for w in weights), nans(*x.shape), nans(*gates.shape)
    swiglu.forward(y.copy(), saved.copy(), rows.copy(), weights, x, experts, gates)  # Compiles.

    monkeypatch.setattr(runtime, "THREADS", threads)
    monkeypatch.setattr(runtime, "np", type("np", (), vars(np) | {"empty": staticmethod(poisoned)}))
    swiglu.forward(y, saved, rows, weights, x, experts, gates)
    swiglu.backward(*gradients, nans(*rows.shape), weights, x, experts, gates, saved, dy)
    assert_close((y, gradients), reference(*case))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for another x86 processor")
def test_a_processor_with_avx2_and_no_bfloat16(tmp_path):
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    program = """
from helpers import *
from moe_jax import apply_experts
from moe_jax.kernels import simd
assert (simd.LANES, simd.HAS_BFLOAT16) == (8, False)
for dtype, tolerance in [("float32", 1e-5), ("bfloat16", 2e-2)]:
    case = layer_case(random_choices(301, 2, 3), 44, 70, 3, dtype)
    assert_close(with_gradients(apply_experts)(*case), reference(*case), tolerance)
"""
    environment = os.environ | older | {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = run([sys.executable, "-c", program], env=environment, cwd=ROOT / "tests")
    assert result.returncode == 0, result.stderr
