"""What can be checked of the GPU paths without a GPU. `scripts/gpu` checks the rest on one."""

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
from helpers import (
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

from moe_jax import ExpertParams, apply_experts
from moe_jax.data import Batch
from moe_jax.errors import InputError
from moe_jax.kernels import backends
from moe_jax.kernels.backends import choose_backend
from moe_jax.kernels.gpu import hopper
from moe_jax.model.mixers import attention
from moe_jax.parallel import make_mesh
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


@pytest.fixture(autouse=True)
def processor_count(monkeypatch):
    """One of JAX's kernels asks the first device for this, which only a GPU knows."""
    gpu = types.SimpleNamespace(core_count=3)
    stand_in = types.SimpleNamespace(**vars(jax) | {"devices": lambda: [gpu]})
    monkeypatch.setattr(hopper.transposed_ragged_dot_mgpu, "jax", stand_in)


@pytest.fixture
def on_hopper(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(backends, "compute_capability", lambda: 9.0)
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
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its interpreter cannot transpose")
def test_the_real_kernels_in_the_interpreter(experts, d_model, width, monkeypatch):
    monkeypatch.setattr(hopper, "only_on", lambda _platform, x, *_, **__: x)

    params, x, experts, gates, dy = case = layer_case(experts, d_model, width, 4, "bfloat16")
    x, dy = (jnp.where(experts < 0, jnp.nan, array) for array in (x, dy))
    with force_gpu_interpret_mode():
        result = layer("mosaic")(params, x, experts, gates, dy)
    assert_close(result, reference(*case), 2e-2)


@pytest.mark.parametrize("shape", [(24576, 1536, 1024, 32, 2), (3, 10, 200, 5, 1)], ids=str)
def test_the_layer_lowers_for_cuda(shape):
    assert for_cuda(layer("mosaic").trace(*abstract_case(*shape))).count(KERNEL_CALL) == 9


@pytest.mark.parametrize("backend", ["mosaic", "auto"])
def test_the_sharded_training_step_lowers_for_cuda(backend, on_hopper):
    mesh = dict.fromkeys(("mesh.data", "mesh.expert", "mesh.model"), 2)
    model = {"model.dtype": "bfloat16", "model.head_dim": 64, "model.remat": True}
    program = Program(tiny_config(mesh | model | {"moe.backend": backend}), make_mesh(2, 2, 2))
    batch = Batch(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(8, 17), (8,)]))
    text = for_cuda(program.trace_step(program.shapes, batch))
    assert (KERNEL_CALL in text, "callback" in text) == (backend == "mosaic", False)
    assert "stablehlo.all_to_all" in text
    assert "__cudnn$fmhaSoftmaxBackward" in text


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


def test_auto_is_xla_on_a_gpu(on_hopper):
    assert choose_backend("auto", jnp.bfloat16) == "xla"


def test_mosaic_names_xla_where_it_cannot_run(tmp_path):
    with pytest.raises(InputError, match="needs dtype bfloat16; for float32, use backend='xla'"):
        apply_experts(*layer_case([[0]], 2, 2, 1)[:4], backend="mosaic")
    with pytest.raises(NotImplementedError, match="Hopper GPU; use backend='xla'"):
        apply_experts(*layer_case([[0]], 2, 2, 1, "bfloat16")[:4], backend="mosaic")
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


@pytest.mark.parametrize("name", ["xla", "ragged_dot", "dense", "PyTorch grouped_mm"])
def test_the_gpu_benchmarks_contenders_compute_the_layer(name, monkeypatch):
    if "PyTorch" in name:
        pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "scripts" / "benchmarks")
    jobs = runpy.run_path(str(ROOT / "scripts" / "benchmarks" / "gpu_jobs.py"))
    result = jobs["measure_layer"](name, (40, 16, 32, 4, 2), seconds=0)
    assert result["error"] is None if name == "dense" else 0 < result["error"] < 3e-2
