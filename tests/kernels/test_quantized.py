"""The CPU's product with quantised weights. `scripts/arm` runs this under emulation too."""

import os
import platform
import sys

import jax
import numpy as np
import pytest
from formats import check_cpu_product, random_weight
from helpers import ROOT, assert_close, layer_case, random_choices, reference, run

from moe_jax.experts import ExpertParams
from moe_jax.experts.provider import apply_provided
from moe_jax.kernels.conversion import converted
from moe_jax.kernels.cpu import linear
from moe_jax.kernels.cpu.weights import slice_rows
from moe_jax.quantization import FORMATS, INT4, INT8

products = jax.jit(linear.products)


@pytest.mark.usefixtures("nan_in_new_memory")
@pytest.mark.parametrize("name", FORMATS)
def test_products_match_float64(name):
    check_cpu_product(name)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_a_tokens_result_does_not_depend_on_the_batch(name):
    weight, values = random_weight(name, (40, 2000))
    x = np.random.default_rng(0).normal(size=(300, 2000)).astype("f")
    (y,) = products(x, (weight,))
    assert_close(y, x @ np.float64(values).T, 1e-2)
    for count in (1, 2, 5):
        np.testing.assert_array_equal(products(x[-count:], (weight,))[0], y[-count:])


@pytest.mark.parametrize("name", ["int8", "q4_0", "q5_0", "q6_k", "mxfp4", "iq4_nl"])
@pytest.mark.parametrize("code", [0x00, 0x77, 0x80, 0xFF])
def test_the_largest_sums_do_not_overflow(name, code):
    weight, _ = random_weight(name, (3, 16384))
    weight.codes.view(np.uint8)[...] = code
    x = np.ones((2, 16384), "f") * np.float32([[1], [-1]])
    values = np.float64(converted(weight, np.float32))
    np.testing.assert_allclose(
        products(x, (weight,))[0], x @ values.T, 0, 1e-4 * abs(values).sum() + 0.05
    )


@pytest.mark.parametrize("format", [INT4, INT8])
def test_nan_stays_in_its_token_and_its_row(format):
    x, weight = np.ones((4, 300), "f"), np.ones((3, 300), "f")
    x[1, 5], x[2, 9], weight[1], weight[2, 3] = np.nan, np.inf, 0, np.nan
    (y,) = products(x, (converted(weight, format),))
    sound, spoiled = [300, 0, np.nan], [np.nan] * 3
    np.testing.assert_allclose(
        np.where(np.isfinite(y), y, np.nan), [sound, spoiled, spoiled, sound], 1e-3
    )


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("tokens", [9, 150])
def test_an_experts_matrices_may_each_have_their_own_format(backend, tokens):
    params, x, experts, gates, dy = layer_case(random_choices(tokens, 3, 4), 280, 90, 4)
    mixed = ExpertParams(*map(converted, params, (INT4, INT8, "bfloat16"), strict=True))
    y, _ = jax.jit(lambda *a: apply_provided(*a, backend, guard=True))(mixed, x, experts, gates)
    expected = reference([converted(own, "float32") for own in mixed], x, experts, gates, dy)[0]
    assert_close(y, expected, 2e-2 if backend == "cpu" else 1e-5)


@pytest.mark.parametrize("threads", [2, 8, 16])
@pytest.mark.parametrize("tokens", [1, 256])
def test_each_thread_gets_several_tasks(threads, tokens):
    assert 1024 // slice_rows(1024, 1024, tokens, threads) >= 4 * threads


OTHER_PROCESSOR = """
import sys
from llvmlite import ir
from moe_jax.kernels.cpu import vectors
lanes, is_vnni = int(sys.argv[1]), sys.argv[2] == "vnni"
vectors.FEATURES[:] = [{16: "+avx512vnni", 8: "+avxvnni"}[lanes]] if is_vnni else []
vectors.LANES = lanes
vectors.FLOATS, vectors.INTEGERS = (ir.VectorType(t, lanes) for t in (vectors.F32, vectors.I32))
from moe_jax.kernels.cpu import dots

def vpdpbusd(builder, name, result, total, unsigned, signed):
    "As Intel's manual defines it."
    assert name == f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    wide = ir.VectorType(vectors.I32, 4 * lanes)
    a, b = (builder.bitcast(words, dots.BYTES) for words in (unsigned, signed))
    each = builder.mul(builder.zext(a, wide), builder.sext(b, wide))
    for byte in range(4):
        total = builder.add(total, vectors.shuffle(builder, each, each, range(byte, 4 * lanes, 4)))
    return total

dots.call = vpdpbusd
from formats import check_cpu_product
for name in sys.argv[3:]:
    check_cpu_product(name)
"""


@pytest.mark.long
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it stands in for other x86 processors")
@pytest.mark.parametrize("processor", [("16", "vnni"), ("4", "plain")], ids=" ".join)
def test_other_processors_with_their_instruction_spelled_out(processor, tmp_path):
    command = [sys.executable, "-c", OTHER_PROCESSOR, *processor, "int4", "iq4_nl", "q6_k"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = run(command, env=environment, cwd=ROOT / "tests")
    assert result.returncode == 0, result.stderr


ASSEMBLY = """
import numba
from numba.core.ccallback import CFunc
from moe_jax.kernels.cpu import quantized, runtime
from moe_jax.quantization import FORMATS
floats, number = numba.types.CPointer(numba.float32), numba.int64
kind = quantized.OfFormat(FORMATS["iq4_xs"])
types = (floats, number, floats, *[number] * 5, floats, kind, *[number] * 3)
product = CFunc(quantized.product, (types, numba.void), {}, runtime.OPTIONS)
product.compile()
print(product._library.get_asm_str())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for other x86 processors")
@pytest.mark.parametrize(
    ("name", "features", "register"),
    [
        ("znver4", "+avx512f,+avx512bw,+avx512vnni", "zmm"),
        ("alderlake", "+avx,+avx2,+avxvnni", "ymm"),
    ],
)
def test_it_compiles_to_vnni(name, features, register):
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    result = run([sys.executable, "-c", ASSEMBLY], env=environment)
    lines = [line for line in result.stdout.splitlines() if register in line]
    assert any("vpdpbusd" in line for line in lines), result.stderr
    assert any("vpshufb" in line for line in lines)
