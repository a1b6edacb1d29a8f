import os
import platform
import sys
import types

import jax
import ml_dtypes
import numba
import numpy as np
import pytest
from helpers import ROOT, assert_close, layer_case, random_choices, reference, run

from moe_jax.kernels import runtime, scalar, schedule, simd, swiglu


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
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"] if simd.HAS_BFLOAT16 else ["float32"])
def test_outputs_and_scratch_full_of_nan_are_overwritten(threads, dtype, monkeypatch):
    def poisoned(shape, dtype=np.float32):
        array = np.zeros(shape, dtype)
        array.view(np.uint8).fill(0xFF)
        return array

    def bits(tree):
        return jax.tree.map(lambda a: a.view(np.uint16) if a.itemsize == 2 else a, tree)

    def layer(params, x, experts, gates, dy):
        inputs, rows = bits((tuple(params), x, experts, gates)), (experts.size, 70)
        y, saved = poisoned(x.shape, x.dtype), poisoned((experts.size, 2, 90), x.dtype)
        gradients = jax.tree.map(lambda a: poisoned(a.shape, a.dtype), (tuple(params), x, gates))
        swiglu.forward(bits(y), bits(saved), poisoned(rows), *inputs)
        swiglu.backward(*bits(gradients), poisoned(rows), *inputs, bits(saved), bits(dy))
        return y, gradients

    experts = random_choices(1200, 2, 6, skew=4)
    experts[::7] = -1
    case = jax.tree.map(np.array, layer_case(experts, 70, 90, 7, dtype))
    layer(*case)  # Numba has to see the real NumPy while it compiles.
    monkeypatch.setattr(runtime, "THREADS", threads)
    for module in (runtime, schedule, swiglu):
        monkeypatch.setattr(module, "np", types.SimpleNamespace(**vars(np) | {"empty": poisoned}))
    assert_close(layer(*case), reference(*case), 1e-5 if dtype == "float32" else 2e-2)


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
