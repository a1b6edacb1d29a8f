"""What can be checked of the GPU paths without a GPU. `scripts/gpu` checks the rest on one."""

import dataclasses
import functools
import os
import re
import runpy
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from formats import random_weight
from helpers import (
    CASES,
    ROOT,
    assert_close,
    groups,
    layer_case,
    reference,
    run,
    tiny_config,
    with_gradients,
)
from jax._src.cudnn import fused_attention_stablehlo
from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode
from paged_cases import CASES as PAGED_CASES
from paged_cases import paged_case

from moe_jax import ExpertParams, apply_experts
from moe_jax.errors import InputError
from moe_jax.experts.provider import apply_provided
from moe_jax.kernels import backends
from moe_jax.kernels.backends import choose_backend
from moe_jax.kernels.gpu import check, device, quantized
from moe_jax.model.layers import linear
from moe_jax.model.mixers import attention
from moe_jax.model.mixers.paged import paged_attention
from moe_jax.parallel import make_mesh
from moe_jax.quantization import FORMATS
from moe_jax.routing.selection import top_experts
from moe_jax.training import train
from moe_jax.training.program import Program

KERNEL_CALL = "custom_call @mosaic_gpu"


def layer(backend):
    return with_gradients(functools.partial(apply_experts, backend=backend))


def abstract_case(tokens, d_model, width, num_experts, top_k):
    shape = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    wide, x = shape((num_experts, width, d_model)), shape((tokens, d_model))
    params = ExpertParams(wide, wide, shape((num_experts, d_model, width)))
    experts = jax.ShapeDtypeStruct((tokens, top_k), jnp.int32)
    return params, x, experts, shape(experts.shape), x


def for_cuda(traced):
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def interpreter(monkeypatch):
    """Runs the real kernels here, on a GPU of three processors."""
    monkeypatch.setattr(device, "only_on", lambda _platform, x, *_, **__: x)
    monkeypatch.setattr(device, "_H100_PROCESSORS", 3)
    with force_gpu_interpret_mode():
        yield


@pytest.fixture
def on_hopper(as_on_gpu, monkeypatch):
    monkeypatch.setattr(backends, "compute_capability", lambda: 9.0)
    monkeypatch.setattr(backends, "kernels_failure", lambda backend: None)
    versions = types.SimpleNamespace(cudnn_get_version=lambda: 91200)
    monkeypatch.setattr(fused_attention_stablehlo, "cuda_versions", versions)


@pytest.mark.parametrize(
    ("experts", "d_model", "width"),
    [
        (groups(257, 0, 255, 0), 70, 130),
        (np.where(groups(3, 9, 5) == 1, -1, groups(3, 9, 5)), 5, 9),
    ],
    ids=["tile edges and empty experts", "skipped rows"],
)
def test_the_real_kernels_in_the_interpreter(experts, d_model, width, interpreter):
    params, x, experts, gates, dy = case = layer_case(experts, d_model, width, 4, "bfloat16")
    x, dy = (jnp.where(experts < 0, jnp.nan, array) for array in (x, dy))
    assert_close(layer("mosaic")(params, x, experts, gates, dy), reference(*case), 2e-2)


@pytest.mark.parametrize("name", PAGED_CASES)
def test_paged_attention_in_the_interpreter(name, interpreter, monkeypatch):
    monkeypatch.setattr(device, "_H100_PROCESSORS", 8)
    arguments, window, expected = paged_case(*PAGED_CASES[name])
    attend = jax.jit(functools.partial(paged_attention, window=window, backend="mosaic"))
    assert_close(attend(*arguments), expected, 2e-2)


def test_the_check_at_first_use_passes_in_the_interpreter_and_can_fail(interpreter, monkeypatch):
    check.check_kernels()
    monkeypatch.setattr(check, "_both_ways", lambda *_: {"product": (np.nan, 1.0)})
    with pytest.raises(ArithmeticError, match="a test product came out wrong"):
        check.check_kernels()


def test_paged_attention_lowers_to_one_kernel_and_no_loop():
    arguments, window, _ = paged_case(*PAGED_CASES["one token"])
    attend = jax.jit(functools.partial(paged_attention, window=window, backend="mosaic"))
    text = for_cuda(attend.trace(*arguments))
    assert (text.count(KERNEL_CALL), "stablehlo.while" in text) == (1, False)


def test_a_nan_in_one_experts_tokens_stays_out_of_the_others_gradients(interpreter):
    params, x, experts, *_ = case = layer_case(groups(5, 9, 7), 6, 10, 3, "bfloat16")
    _, (d_params, *_) = layer("mosaic")(params, jnp.where(experts == 1, jnp.nan, x), *case[2:])
    for found, expected in zip(d_params, reference(*case)[1][0], strict=True):
        assert_close(found[::2], expected[::2], 2e-2)


@pytest.mark.parametrize("num_experts", [7, 4], ids=["slot by slot", "every expert"])
def test_a_few_tokens_take_no_loop_and_no_sort_on_a_gpu(num_experts, on_hopper):
    case = layer_case([[3, 0, -1], [3, 9, 2]], 6, 10, num_experts, "bfloat16")
    params, x, experts, gates, _ = case
    params = jax.tree.map(lambda stack: stack.at[1].set(jnp.nan), params)  # No token chose it.
    gates = jnp.where(experts < 0, jnp.nan, gates)
    for backend in ("xla", "mosaic"):
        forward = jax.jit(functools.partial(apply_experts, backend=backend))
        assert_close(forward(params, x, experts, gates), reference(*case)[0], 2e-2)
        assert not re.search(r"stablehlo\.(while|sort)", for_cuda(forward.trace(*case[:4])))


@pytest.mark.parametrize("guard", [False, True])
def test_decode_on_hopper_in_the_interpreter(guard, interpreter, monkeypatch):
    """From a pool of 9 experts, of which a step can name 4. The tiles are narrow ones."""
    monkeypatch.setattr(device, "_H100_PROCESSORS", 8)
    case = layer_case([[8, 0], [5, -1], [8, 8], [0, 5]], 128, 128, 9, "bfloat16")
    run = jax.jit(functools.partial(apply_provided, backend="mosaic", distinct=4, guard=guard))
    y, norms = run(*case[:4])
    assert_close(y, reference(*case)[0], 2e-2)
    np.testing.assert_array_equal(norms > 0, guard & (case[2] >= 0))
    assert " sort[" not in str(run.trace(*case[:4]).jaxpr)


@pytest.mark.parametrize("name", FORMATS)
def test_quantised_products_in_the_interpreter(name, interpreter):
    depth = 256 if name.endswith(("_k", "_xs")) else 320  # llama.cpp has only whole blocks.
    weight, values = random_weight(name, (70 if name == "q4_0" else 64, depth))
    x = jnp.asarray(np.random.default_rng(0).normal(size=(3, depth)), jnp.bfloat16)
    found = jax.jit(quantized.dense_product)(x, weight.with_panel(1))
    assert_close(found, np.float64(x) @ np.float64(values).T, 1e-2)


@pytest.mark.parametrize("held", [2, 9], ids=["a layer", "a pool"])
def test_quantised_experts_in_the_interpreter(held, interpreter):
    """One expert has two tiles, and `down` is in a format that is first given a byte a code."""
    choices = np.where(groups(130, 5, 2) == 2, -1, groups(130, 5, 2) * (held - 1))
    _, x, experts, gates, dy = layer_case(choices, 64, 64, held, "bfloat16")
    pairs = [random_weight(name, (held * 64, 64)) for name in ("int4", "mxfp4", "q5_0")]
    stacks = [
        dataclasses.replace(
            jax.tree.map(lambda array: array.reshape(held, 64, -1), weight.with_panel(1)),
            matrix_shape=(64, 64),
        )
        for weight, _ in pairs
    ]
    floats = ExpertParams(*(values.reshape(held, 64, 64) for _, values in pairs))
    run = jax.jit(functools.partial(apply_provided, backend="mosaic", distinct=2))
    arguments = (ExpertParams(*stacks), x, experts, gates)
    assert_close(run(*arguments)[0], reference(floats, x, experts, gates, dy)[0], 2e-2)
    assert "wgmma" in str(run.trace(*arguments).jaxpr)


def test_dense_weights_with_scales_by_group_take_the_kernel_for_several_tokens(on_hopper):
    def kernels(name, tokens):
        weight = nnx.Param(random_weight(name, (64, 256))[0].with_panel(1))
        product = jax.jit(functools.partial(linear, backend="auto"))
        traced = product.trace(jnp.ones((tokens, 256), jnp.bfloat16), weight)
        return for_cuda(traced).count(KERNEL_CALL)

    assert [kernels("q4_k", 4), kernels("q4_k", 1), kernels("int8", 4)] == [1, 0, 0]


@pytest.mark.parametrize("name", PAGED_CASES)
@pytest.mark.parametrize("is_static", [False, True])
def test_paged_attention_in_xla(name, is_static, request, monkeypatch):
    if is_static:
        request.getfixturevalue("as_on_gpu")
        monkeypatch.setattr("moe_jax.model.mixers.paged._STEP_SCORES", 1 << 14)
    arguments, window, expected = paged_case(*PAGED_CASES[name])
    attend = jax.jit(functools.partial(paged_attention, window=window, backend="xla"))
    assert_close(attend(*arguments), expected, 2e-2)
    assert (" while[" in str(attend.trace(*arguments).jaxpr)) != is_static


@pytest.mark.parametrize("name", ["odd widths", "one busy expert", "same expert twice"])
def test_the_grouped_product_of_a_tpu(name, monkeypatch):
    monkeypatch.setattr("moe_jax.experts.xla.target_platform", lambda: "tpu")
    experts, *sizes = CASES[name]
    experts = np.pad(experts, ((0, 1), (0, 0)), constant_values=-1)
    params, x, experts, gates, dy = case = layer_case(experts, *sizes)
    run = layer("xla")
    assert_close(run(params, x.at[-1].set(jnp.nan), experts, gates, dy), reference(*case))
    assert "ragged_dot_general" in str(run.trace(*case).jaxpr)


def test_top_k_on_a_gpu_breaks_ties_and_bars_experts_as_elsewhere(request):
    values = np.random.default_rng(0).choice([-np.inf, 0, 1, 2, np.nan], (200, 7)).astype("f")
    expected = top_experts(values, 5)
    request.getfixturevalue("on_hopper")
    np.testing.assert_array_equal(top_experts(values, 5), expected)


@pytest.mark.parametrize("chosen", [None, "tensorfloat32"])
def test_float32_products_lower_to_float32_unless_the_user_chooses(chosen, on_hopper):
    config = tiny_config({"moe.num_shared_experts": 1})
    program = Program(config, make_mesh(1, 1, 1))
    with jax.default_matmul_precision(chosen):
        text = for_cuda(program.trace_step())
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert all("HIGHEST" in product for product in products) == (chosen is None)


@pytest.mark.parametrize("shape", [(24576, 1536, 1024, 32, 2), (3, 10, 200, 5, 1)], ids=str)
def test_the_layer_lowers_for_cuda(shape):
    assert for_cuda(layer("mosaic").trace(*abstract_case(*shape))).count(KERNEL_CALL) == 7


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_the_sharded_training_step_lowers_for_cuda(backend, on_hopper):
    mesh = dict.fromkeys(("mesh.data", "mesh.expert", "mesh.model"), 2)
    model = {"model.dtype": "bfloat16", "model.head_dim": 64, "model.remat": True}
    program = Program(tiny_config(mesh | model | {"moe.backend": backend}), make_mesh(2, 2, 2))
    text = for_cuda(program.trace_step())
    assert (KERNEL_CALL in text, "callback" in text) == (backend == "auto", False)
    assert "stablehlo.all_to_all" in text
    assert ("__cudnn$fmhaSoftmaxBackward" in text) == (backend == "auto")


@pytest.mark.parametrize(
    ("dtype", "size", "fused"),
    [("bfloat16", 64, True), ("float32", 64, False), ("bfloat16", 6, False)],
)
def test_attention_uses_cudnn_where_it_applies(dtype, size, fused, on_hopper):
    q = jax.ShapeDtypeStruct((1, 32, 2, size), dtype)
    for backend, expected in (("auto", fused), ("xla", False)):
        jaxpr = jax.make_jaxpr(attention.causal_attention, static_argnums=3)(q, q, q, backend)
        assert ("dot_product_attention_fwd" in str(jaxpr)) == expected


@pytest.mark.parametrize("num_experts", [32, 256])
def test_xla_has_static_loops_and_work_and_memory_that_follow_k(num_experts, on_hopper):
    def products(jaxpr, repeats=1):
        for equation in jaxpr.eqns:
            assert equation.primitive.name not in ("while", "cond")
            if equation.primitive.name == "dot_general":
                summed = equation.params["dimension_numbers"][0][0][0]
                depth = equation.invars[0].aval.shape[summed]
                yield repeats * equation.outvars[0].aval.size * depth
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from products(inner, repeats * equation.params.get("length", 1))

    tokens, d_model, width, top_k = 32768, 1024, 512, 2
    traced = layer("xla").trace(*abstract_case(tokens, d_model, width, num_experts, top_k))
    least = 9 * tokens * top_k * d_model * width
    assert least <= sum(products(traced.jaxpr.jaxpr)) <= 1.6 * least
    tensors = set(re.findall(r"tensor<([\dx]+)x\D", for_cuda(traced)))
    largest = max(np.prod([int(size) for size in dims.split("x")]) for dims in tensors)
    assert largest <= num_experts * tokens * width / 8


def test_auto_is_mosaic_on_hopper_where_its_kernels_work(on_hopper, monkeypatch):
    assert [choose_backend("auto", dtype) for dtype in ("bfloat16", "float32")] == ["mosaic", "xla"]
    monkeypatch.setattr(backends, "kernels_failure", lambda backend: "no ptxas")
    assert choose_backend("auto", jnp.bfloat16) == "xla"


def test_mosaic_names_xla_where_it_cannot_run(tmp_path):
    with pytest.raises(InputError, match="needs dtype bfloat16; for float32, use backend='xla'"):
        apply_experts(*layer_case([[0]], 2, 2, 1)[:4], backend="mosaic")
    with pytest.raises(NotImplementedError, match="Hopper GPU; use backend='xla'"):
        apply_experts(*layer_case([[0]], 128, 128, 1, "bfloat16")[:4], backend="mosaic")
    with pytest.raises(InputError, match="Hopper GPU; use backend='xla'"):
        train(tiny_config({"moe.backend": "mosaic", "model.dtype": "bfloat16"}), tmp_path)


def test_mosaic_names_xla_on_an_older_gpu(monkeypatch):
    monkeypatch.setattr(backends, "compute_capability", lambda: 8.0)
    with pytest.raises(InputError, match="Hopper GPU; use backend='xla'"):
        choose_backend("mosaic", jnp.bfloat16)


def test_the_gpu_command_says_when_there_is_no_gpu():
    result = run([ROOT / "scripts" / "gpu"], env=os.environ | {"PYTHON": sys.executable})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("JAX sees no NVIDIA GPU")


@pytest.mark.long
@pytest.mark.parametrize("job", ["check_server", "check_mesh", "check_device_pool"])
def test_the_gpu_benchmarks_serving_jobs_run(job, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "benchmarks")
    jobs = runpy.run_path(str(ROOT / "scripts" / "benchmarks" / "gpu_serving.py"))
    assert jobs[job]({"model.num_layers": 3, "moe.d_expert": 512})["tokens_per_second"] > 0


@pytest.mark.parametrize("name", ["xla", "ragged_dot", "dense", "PyTorch grouped_mm"])
def test_the_gpu_benchmarks_contenders_compute_the_layer(name, monkeypatch):
    if "PyTorch" in name:
        pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "scripts" / "benchmarks")
    jobs = runpy.run_path(str(ROOT / "scripts" / "benchmarks" / "gpu_jobs.py"))
    result = jobs["measure_layer"](name, (40, 16, 32, 4, 2), seconds=0)
    assert result["error"] is None if name == "dense" else 0 < result["error"] < 3e-2
