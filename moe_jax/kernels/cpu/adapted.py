"""Both passes of frozen experts with LoRA adapters, in float32. A thread takes a whole expert.

The frozen matrices are read as they are held, in any format, and get no gradient.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from moe_jax.kernels.cpu.attention import scale_row
from moe_jax.kernels.cpu.expert_rows import (
    CHUNK_ROWS,
    activate,
    activate_backward,
    chunk_size,
    gather,
    store,
)
from moe_jax.kernels.cpu.host import Call, host_call, padded, prefer_huge_pages, unpack
from moe_jax.kernels.cpu.matmul import Workspace, matmul, workspace
from moe_jax.kernels.cpu.runtime import helper
from moe_jax.kernels.cpu.scalar import Float
from moe_jax.kernels.cpu.schedule import make_plan, plan_shapes, sum_by_token, task_at
from moe_jax.kernels.cpu.team import TASK, claim, threads_for
from moe_jax.kernels.cpu.weights import (
    kernel_argument,
    matrix_in,
    multiply,
    multiply_transposed,
    scratch_for,
)
from moe_jax.quantization import Weight

Array = np.ndarray
Factors = tuple[tuple[jax.Array, jax.Array], ...]  # Each matrix's a [E, r, in] and b [E, out, r].

_GATE, _UP, _DOWN = range(3)


class Layer(NamedTuple):
    weights: tuple[Weight, ...]  # gate, up and down
    factors: Factors
    scale: jax.Array  # [1] of the adapters
    curve: jax.Array


@helper
def _scaled_product(narrow: Array, x: Array, factor: Array, scale: Float, work: Workspace) -> None:
    """narrow [N, r] = scale · x [N, in] @ factor [in, r]"""
    matmul(narrow, x, factor, False, work)
    for row in range(len(narrow)):
        scale_row(narrow[row], scale)


def _forward(call: Call) -> None:
    team, (y, saved, outputs, plan), own, arguments = unpack(call)
    weights, factors, scale, curve, x, experts, gates = arguments
    inputs, gate, up, hidden, spare, total, scratch, work = own
    width = saved.shape[2]
    d_model = x.shape[1]
    scales = gates.reshape(gates.size)
    prefer_huge_pages(saved)
    prefer_huge_pages(outputs)
    _, busy = make_plan(team, plan, experts)
    while claim(team, busy):
        expert, start, end, _ = task_at(plan, team[TASK])
        step = chunk_size(end - start)
        for first in range(start, end, step):
            slots = plan[0][first : min(first + step, end)]
            n = len(slots)
            gather(inputs, x, slots, experts.shape[1])
            sources = (inputs[:n, :d_model], inputs[:n, :d_model], hidden[:n, :width])
            targets = (gate[:n, :width], up[:n, :width], outputs[first : first + n, :d_model])
            for which in range(3):
                for i in range(n if which == _DOWN else 0):
                    activate(hidden[i, :width], gate[i], up[i], curve, scales[slots[i]])
                    store(saved[first + i, _GATE], gate[i])
                    store(saved[first + i, _UP], up[i])
                a, b = factors[which]
                matrix = matrix_in(weights, which, expert)
                multiply(targets[which], sources[which], matrix, 0, scratch)
                narrow = spare[:n, : a.shape[1]]
                _scaled_product(narrow, sources[which], a[expert].T, scale[0], work)
                matmul(targets[which], narrow, b[expert].T, True, work)
    sum_by_token(team, y, outputs, plan[1], total)


def _backward(call: Call) -> None:
    team, (d_factors, dx, d_gates, d_inputs, plan), own, arguments = unpack(call)
    weights, factors, scale, curve, x, experts, gates, saved, dy = arguments
    inputs, d_outputs, d_hidden, hidden, d_gate, d_up, spares, total, scratch, work = own
    width = saved.shape[2]
    d_model = x.shape[1]
    scales = gates.reshape(gates.size)
    d_scales = d_gates.reshape(gates.size)
    prefer_huge_pages(d_inputs)
    while claim(team, 1):
        d_scales[:] = 0
    tasks, _ = make_plan(team, plan, experts)
    while claim(team, tasks):
        expert, start, end, _ = task_at(plan, team[TASK])
        for which in range(3 if start == end else 0):
            for gradient in d_factors[which]:
                gradient[expert] = 0
        step = chunk_size(end - start)
        for first in range(start, end, step):
            slots = plan[0][first : min(first + step, end)]
            n = len(slots)
            gather(inputs, x, slots, experts.shape[1])
            gather(d_outputs, dy, slots, experts.shape[1])
            d_tokens = d_inputs[first : first + n, :d_model]
            sources = (inputs[:n, :d_model], inputs[:n, :d_model], hidden[:n, :width])
            d_sources = (d_tokens, d_tokens, d_hidden[:n, :width])
            d_targets = (d_gate[:n, :width], d_up[:n, :width], d_outputs[:n, :d_model])
            for which in range(_DOWN, -1, -1):
                a, b = factors[which]
                d_a, d_b = d_factors[which]
                d_source = d_sources[which]
                d_target = d_targets[which]
                matrix = matrix_in(weights, which, expert)
                depth = d_source.shape[1]
                multiply_transposed(d_source, d_target, matrix, depth, 0, which == _GATE, scratch)
                d_narrow = spares[0][:n, : a.shape[1]]
                _scaled_product(d_narrow, d_target, b[expert], scale[0], work)
                matmul(d_source, d_narrow, a[expert], True, work)
                for i in range(n if which == _DOWN else 0):
                    rows = d_gate[i], d_up[i], hidden[i], d_hidden[i], saved[first + i]
                    d_scales[slots[i]] = activate_backward(*rows, curve, scales[slots[i]])
                narrow = spares[1][:n, : a.shape[1]]
                _scaled_product(narrow, sources[which], a[expert].T, scale[0], work)
                matmul(d_a[expert], d_narrow.T, sources[which], first > start, work)
                matmul(d_b[expert], d_target.T, narrow, first > start, work)
    sum_by_token(team, dx, d_inputs, plan[1], total)


class _Sizes:
    def __init__(self, layer: Layer, experts: jax.Array) -> None:
        shape: tuple[int, ...] = layer.weights[_GATE].shape
        count, self.width, self.d_model = shape
        self.rank = layer.factors[_GATE][0].shape[1]
        self.chunk = min(experts.size, CHUNK_ROWS)
        self.threads = threads_for(experts.size * 3 * self.d_model * self.width)
        self.by_row = ShapeDtypeStruct((experts.size, self.d_model), jnp.float32)
        # A plan for one thread cuts no expert in two, so no gradient has parts to add up.
        self.plan = plan_shapes(experts, count, experts.size, threads=1)
        depth = max(self.d_model, self.width)
        self.common_scratch = padded(self.d_model), scratch_for(depth), workspace(jnp.float32)


def forward(
    layer: Layer, x: jax.Array, experts: jax.Array, gates: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """y [T, D], and the pre-activations [T · K, 2, F]."""
    sizes = _Sizes(layer, experts)
    saved = ShapeDtypeStruct((experts.size, 2, sizes.width), jnp.float32)
    results = x, saved, sizes.by_row, sizes.plan
    scratch = (
        padded(sizes.chunk, sizes.d_model),
        *[padded(sizes.chunk, sizes.width)] * 3,
        padded(sizes.chunk, sizes.rank),
        *sizes.common_scratch,
    )
    arguments = kernel_argument(layer.weights, x.dtype), *layer[1:], x, experts, gates
    return host_call(_forward, sizes.threads, results, scratch, *arguments)[:2]


def backward(
    layer: Layer,
    x: jax.Array,
    experts: jax.Array,
    gates: jax.Array,
    saved: jax.Array,
    dy: jax.Array,
) -> tuple[Factors, jax.Array, jax.Array]:
    """The gradients of the adapters, x and the gates."""
    sizes = _Sizes(layer, experts)
    results = layer.factors, x, gates, sizes.by_row, sizes.plan
    scratch = (
        *[padded(sizes.chunk, sizes.d_model)] * 2,
        *[padded(sizes.chunk, sizes.width)] * 4,
        padded(2, sizes.chunk, sizes.rank),
        *sizes.common_scratch,
    )
    weights = kernel_argument(layer.weights, x.dtype, transposed=True)
    arguments = weights, *layer[1:], x, experts, gates, saved, dy
    return host_call(_backward, sizes.threads, results, scratch, *arguments)[:3]
