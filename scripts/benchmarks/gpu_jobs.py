"""The jobs of `gpu.py`: `gpu_jobs.py JOB ARGUMENTS` prints one line of JSON for each call."""

import functools
import json
import sys
import time

import gpu_decode
import gpu_serving
import jax
import jax.numpy as jnp
import numpy as np
from common import combine, dispatch, forward_backward, layer_inputs, ragged_dot_layer, to_torch

from moe_jax import Config, ExpertParams, apply_experts
from moe_jax.errors import first_line
from moe_jax.kernels.backends import compute_capability
from moe_jax.parallel import make_mesh

CHECKED_TOKENS = 256
SKEW = 0.3  # About what a balanced router leaves.
STEP_CONFIG = {
    "model.d_model": 1536,
    "model.num_heads": 12,
    "model.num_layers": 4,
    "model.dtype": "bfloat16",
    "moe.d_expert": 1024,
    "data.batch_size": 12,
    "data.seq_len": 2048,
    "optimizer.learning_rate": 3e-4,
}


def describe_device():
    return {
        "name": jax.devices()[0].device_kind,
        "capability": compute_capability(),
        "jax": jax.__version__,
    }


def check_backend(backend):
    """Cases of the CPU suite, and one with NaN wherever it must not matter, against float64."""
    from helpers import CASES, assert_close, layer_case, reference, with_gradients

    layer = with_gradients(functools.partial(apply_experts, backend=backend))
    names = ["tile edges", "one token", "one busy expert"]  # Each costs a compilation.
    for name in names:
        case = layer_case(*CASES[name], "bfloat16")
        assert_close(layer(*case), reference(*case), 2e-2)

    experts = np.where(CASES["tile edges"][0] == 1, -1, 0)
    params, x, experts, gates, dy = case = layer_case(experts, 72, 160, 2, "bfloat16")
    params = ExpertParams(*(w.at[1].set(jnp.nan) for w in params))
    x, gates, dy = (jnp.where(experts < 0, jnp.nan, array) for array in (x, gates, dy))
    assert_close(layer(params, x, experts, gates, dy), reference(*case), 2e-2)
    if backend == "mosaic":
        return {"passed": len(names) + 1}

    with jax.default_matmul_precision("highest"):
        case = layer_case(*CASES["tile edges"], "float32")
        assert_close(layer(*case), reference(*case), 1e-5)
    return {"passed": len(names) + 2}


def check_attention():
    """What `auto` picks for bfloat16, against plain float32: grouped heads, odd length, a mesh."""
    from helpers import assert_close

    from moe_jax.model.mixers.attention import causal_attention

    @functools.partial(jax.jit, static_argnums=0)
    def run(backend, q, k, v, dy):
        y, pullback = jax.vjp(lambda *heads: causal_attention(*heads, backend), q, k, v)
        return y, pullback(dy)

    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(2, 131, heads, 64)).astype(jnp.bfloat16) for heads in (4, 2, 2, 4)]
    with jax.default_matmul_precision("highest"):
        expected = run("xla", *map(np.float32, inputs))
    with jax.set_mesh(make_mesh(data=min(2, jax.device_count()))):
        assert_close(run("auto", *inputs), expected, 3e-2)
    return {"passed": 1}


def check_paged_attention():
    """What `auto` picks for a KV cache that holds NaN wherever it is unwritten, against float64."""
    from helpers import assert_close
    from paged_cases import CASES, paged_case

    from moe_jax.model.mixers.paged import paged_attention

    for case in CASES.values():
        arguments, window, expected = paged_case(*case)
        attend = jax.jit(functools.partial(paged_attention, window=window, backend="auto"))
        assert_close(attend(*arguments), expected, 2e-2)
    return {"passed": len(CASES)}


def seconds_per_call(call, wait, seconds):
    """Calls are queued back to back, as in training, in bursts that double until one is long."""
    wait(call())
    calls = 1
    while True:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        elapsed = time.perf_counter() - start
        if elapsed >= seconds:
            return elapsed / calls
        calls *= 2


@jax.jit
def float32_reference(params, x, experts, gates, dy):
    """The first tokens' y, dx and gate gradients, and the last expert's weight gradients."""

    def expert_term(number, weights, x, gates, experts):
        gate, up, down = (w.astype(jnp.float32).T for w in weights)
        weight = gates.sum(1, keepdims=True, where=experts == number)
        return weight * ((jax.nn.silu(x @ gate) * (x @ up)) @ down)

    def some_tokens(x, gates):
        term = jax.checkpoint(lambda e: expert_term(*e, x, gates, experts[:CHECKED_TOKENS]))
        return jax.lax.map(term, (jnp.arange(len(params.gate)), params)).sum(0)

    with jax.default_matmul_precision("highest"):
        x = x.astype(jnp.float32)
        dy = dy.astype(jnp.float32)
        y, pullback = jax.vjp(some_tokens, x[:CHECKED_TOKENS], gates[:CHECKED_TOKENS])
        last = [w[-1].astype(jnp.float32) for w in params]
        number = len(params.gate) - 1
        d_last = jax.vjp(lambda w: expert_term(number, w, x, gates, experts), last)[1](dy)[0]
        return [y, *pullback(dy[:CHECKED_TOKENS]), *(d.T for d in d_last)]


def checked_parts(y, gradients):
    d_params, dx, d_gates = gradients
    d_last = (d[-1].T if isinstance(d_params, ExpertParams) else d[-1] for d in d_params)
    return [*(array[:CHECKED_TOKENS] for array in (y, dx, d_gates)), *d_last]


def dense_layer(params, x, experts, gates):
    """The same operations on one expert's weights, with no routing: the limit."""
    gate, up, down = (w[0].T for w in params)
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def measure_jax(layer, inputs, seconds):
    forward = jax.jit(layer)
    both = forward_backward(layer).lower(*inputs).compile()
    usage = both.memory_analysis()
    return [np.float32(part) for part in checked_parts(*both(*inputs))], {
        "forward": seconds_per_call(lambda: forward(*inputs[:4]), jax.block_until_ready, seconds),
        "both": seconds_per_call(lambda: both(*inputs), jax.block_until_ready, seconds),
        "bytes": usage.argument_size_in_bytes
        + usage.output_size_in_bytes
        + usage.temp_size_in_bytes,
    }


def measure_torch(inputs, seconds):
    import torch

    on_gpu = jax.default_backend() == "gpu"
    gate, up, down, x, experts, gates, dy = (
        to_torch(array, "cuda" if on_gpu else "cpu") for array in jax.tree.leaves(inputs)
    )
    w_in = torch.cat([gate, up], 2)
    del gate, up
    leaves = [tensor.requires_grad_() for tensor in (w_in, down, x, gates)]
    numbers = torch.arange(len(down), device=x.device)

    class Linear(torch.autograd.Function):
        """`function(tensor, indices)`, whose gradient is `transpose` and not a scatter."""

        @staticmethod
        def forward(context, tensor, indices, function, transpose):
            context.gradient = lambda d: transpose(d, indices)
            return function(tensor, indices)

        @staticmethod
        def backward(context, d):
            return context.gradient(d), None, None, None

    def layer():
        sorted_experts, order = experts.flatten().sort()
        indices = order // experts.shape[1], order.argsort().view(experts.shape)
        ends = torch.searchsorted(sorted_experts, numbers, right=True, out_int32=True)
        rows = Linear.apply(x, indices, dispatch, combine)
        gate, up = torch._grouped_mm(rows, w_in, ends).chunk(2, 1)
        hidden = torch.nn.functional.silu(gate) * up * gates.flatten()[order, None].to(x.dtype)
        return Linear.apply(torch._grouped_mm(hidden, down, ends), indices, combine, dispatch)

    def both():
        y = layer()
        d_in, d_down, dx, d_gates = torch.autograd.grad(y, leaves, dy)
        return y.detach(), ((*d_in.chunk(2, 2), d_down), dx, d_gates)

    def wait(_):
        if on_gpu:
            torch.cuda.synchronize()

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    return [part.float().cpu().numpy() for part in checked_parts(*both())], {
        "forward": seconds_per_call(torch.no_grad()(layer), wait, seconds),
        "both": seconds_per_call(both, wait, seconds),
        "bytes": torch.cuda.max_memory_allocated() if on_gpu else 0,
    }


def measure_layer(name, shape, seconds=0.3):
    """Seconds forward and for both passes, peak bytes, and the largest relative error."""
    if name == "dense":
        tokens, d_model, width, _, top_k = shape
        inputs = layer_inputs((tokens * top_k, d_model, width, 1, 1), "bfloat16", SKEW)
        return measure_jax(dense_layer, inputs, seconds)[1] | {"error": None}
    inputs = layer_inputs(shape, "bfloat16", SKEW)
    expected = jax.device_get(float32_reference(*inputs))
    if name in ("PyTorch grouped_mm", "ragged_dot"):  # They are written for [in, out] weights.
        inputs = inputs[0].to_weights(), *inputs[1:]
    if name == "PyTorch grouped_mm":
        parts, figures = measure_torch(inputs, seconds)
    elif name == "ragged_dot":
        parts, figures = measure_jax(ragged_dot_layer, inputs, seconds)
    else:
        parts, figures = measure_jax(
            functools.partial(apply_experts, backend=name), inputs, seconds
        )
    errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(parts, expected, strict=True)]
    return figures | {"error": float(np.max(errors))}


def measure_step(backend):
    """A whole training step. It also fails unless the model learns its one batch."""
    from moe_jax.data import Batch
    from moe_jax.training.program import Program

    config = Config.from_dict(STEP_CONFIG | {"moe.backend": backend, "steps": 100})
    rows = config.data.batch_size
    length = config.data.seq_len
    tokens = np.random.default_rng(0).integers(0, 256, (rows, length + 1), np.int32)
    program = Program(config, make_mesh())
    batch = program.batch(lambda row: Batch(tokens[row], np.int32(length)), 0, rows)
    state = program.init()
    losses = []

    def step():
        nonlocal state
        state, totals, _ = program.step(state, batch)
        losses.append(totals.loss)
        return state

    seconds = seconds_per_call(step, jax.block_until_ready, 2.0)
    assert losses[-1] < losses[0], f"the loss went from {losses[0]} to {losses[-1]}"
    assert state.skipped == 0, f"{state.skipped} steps had non-finite gradients"
    return {"tokens_per_second": rows * length / seconds}


if __name__ == "__main__":
    jobs = vars(gpu_decode) | vars(gpu_serving) | globals()
    for arguments in json.loads(sys.argv[2]):
        try:
            result = jobs[sys.argv[1]](*arguments)
        except Exception as error:  # Such as running out of memory. The next shape may still fit.
            result = {"failed": f"{type(error).__name__}: {first_line(error)[:150]}"}
        print(json.dumps(result), flush=True)
