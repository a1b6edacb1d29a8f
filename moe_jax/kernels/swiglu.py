"""The experts' forward and backward passes. A thread takes an expert and reads it in place.

Threads never add into the same memory, so results do not depend on their timing.
"""

from typing import Any

import numpy as np

from moe_jax.kernels.matmul import Workspace, ceil_divide, matmul, workspace
from moe_jax.kernels.runtime import helper, kernel, scratch, share_work, take_next
from moe_jax.kernels.scalar import ONE, add_in_any_order, narrow, sigmoid, widen
from moe_jax.kernels.schedule import Schedule, schedule, sum_by_token

_CHUNK_ROWS = 512  # Rows taken at a time, so that their activations stay in cache.

Array = np.ndarray
Weights = tuple[Array, Array, Array]  # gate [E, D, F], up [E, D, F], down [E, F, D]


@helper
def _chunk_size(rows: int) -> int:
    return max(1, ceil_divide(rows, max(1, ceil_divide(rows, _CHUNK_ROWS))))


@helper
def _gather(out: Array, x: Array, slots: Array, top_k: int) -> None:
    for i in range(len(slots)):
        source, target = x[slots[i] // top_k], out[i]
        for j in range(len(source)):
            target[j] = source[j]


@helper
def _store(target: Array, source: Array) -> None:
    for j in range(len(target)):
        target[j] = narrow(source[j], target)


@helper
def _activate(out: Array, gate: Array, up: Array, scale: Any) -> None:
    for j in range(len(out)):
        out[j] = narrow(scale * gate[j] * sigmoid(gate[j]) * up[j], out)


@helper
def _activate_backward(
    d_gate: Array, d_up: Array, hidden: Array, d_hidden: Array, saved: Array, scale: Any
) -> Any:
    """Fills one row's pre-activation gradients and scaled activation. Returns scale's gradient."""
    d_scale = np.float32(0)
    for j in range(saved.shape[1]):
        gate, up = widen(saved[0, j]), widen(saved[1, j])
        s, d = sigmoid(gate), d_hidden[j]
        d_scale = add_in_any_order(d_scale, d * gate * s * up)
        hidden[j] = narrow(scale * gate * s * up, hidden)
        d_up[j] = narrow(scale * d * gate * s, d_up)
        d_gate[j] = narrow(scale * d * up * s * (ONE + gate * (ONE - s)), d_gate)
    return d_scale


@kernel
def _forward_tasks(
    counter: Array, plan: Schedule, weights: Weights, x: Array, gates: Array,
    outputs: Array, saved: Array, buffers: tuple[Array, ...], work: Workspace,
) -> None:  # fmt: skip
    inputs, gate, up, hidden = buffers
    width, top_k = weights[0].shape[2], plan.rows.shape[1]
    while True:
        task = take_next(counter)
        if task >= len(plan.tasks):
            return
        expert, start, end = plan.tasks[task, 0], plan.tasks[task, 1], plan.tasks[task, 2]
        step = _chunk_size(end - start)
        for first in range(start, end, step):
            slots = plan.slots[first : min(first + step, end)]
            n = len(slots)
            _gather(inputs, x, slots, top_k)
            tokens = inputs[:n, : x.shape[1]]
            matmul(gate[:n, :width], tokens, weights[0][expert], False, work)
            matmul(up[:n, :width], tokens, weights[1][expert], False, work)
            for i in range(n):
                _activate(hidden[i, :width], gate[i], up[i], gates[slots[i]])
                if len(saved):
                    _store(saved[first + i, 0], gate[i])
                    _store(saved[first + i, 1], up[i])
            matmul(outputs[first : first + n], hidden[:n, :width], weights[2][expert], False, work)


@kernel
def _backward_tasks(
    counter: Array, plan: Schedule, weights: Weights, x: Array, gates: Array, saved: Array,
    dy: Array, d_weights: Weights, d_inputs: Array, d_gates: Array, parts: Array,
    buffers: tuple[Array, ...], own_sums: Array, work: Workspace,
) -> None:  # fmt: skip
    inputs, d_outputs, d_hidden, hidden, d_gate, d_up = buffers
    width, top_k = weights[0].shape[2], plan.rows.shape[1]
    while True:
        task = take_next(counter)
        if task >= len(plan.tasks):
            return
        expert, start, end = plan.tasks[task, 0], plan.tasks[task, 1], plan.tasks[task, 2]
        part = plan.tasks[task, 3]
        # Weight gradients are summed in float32: in place if they can be, else on the side.
        in_place = part < 0 and x.itemsize == 4
        sums = own_sums if part < 0 else parts[part]
        step = _chunk_size(end - start)
        for first in range(start, end, step):
            slots = plan.slots[first : min(first + step, end)]
            n = len(slots)
            _gather(inputs, x, slots, top_k)
            _gather(d_outputs, dy, slots, top_k)
            tokens, d_tokens = inputs[:n, : x.shape[1]], d_outputs[:n, : x.shape[1]]
            matmul(d_hidden[:n, :width], d_tokens, weights[2][expert].T, False, work)
            for i in range(n):
                d_gates[slots[i]] = _activate_backward(
                    d_gate[i], d_up[i], hidden[i], d_hidden[i], saved[first + i], gates[slots[i]]
                )
            lefts = (tokens, tokens, hidden[:n, :width])
            rights = (d_gate[:n, :width], d_up[:n, :width], d_tokens)
            for w in range(3):
                d_weight = d_weights[w][expert]
                total = d_weight.view(np.float32) if in_place else sums[w].reshape(d_weight.shape)
                matmul(total, lefts[w].T, rights[w], first > start, work)
            for w in range(2):
                matmul(d_inputs[first : first + n], rights[w], weights[w][expert].T, w > 0, work)
        for w in range(3):
            flat = d_weights[w][expert].reshape(sums.shape[1])
            if start == end:
                flat[:] = 0
            elif part < 0 and not in_place:
                _store(flat, sums[w])


@kernel
def _sum_parts(counter: Array, d_weights: Weights, parts: Array, owners: Array) -> None:
    """Adds up the weight gradients of experts that several tasks shared."""
    while True:
        task = take_next(counter)
        if task >= 3 * len(parts):
            return
        first, w = task // 3, task % 3
        if first == 0 or owners[first - 1] != owners[first]:
            total = parts[first, w]
            for part in range(first + 1, len(parts)):
                if owners[part] == owners[first]:
                    for j in range(len(total)):
                        total[j] += parts[part, w, j]
            _store(d_weights[w][owners[first]].reshape(len(total)), total)


def _buffers(plan: Schedule, *shapes: tuple[int, Any]) -> tuple[Array, ...]:
    rows = min(_CHUNK_ROWS, plan.tasks[0, 2] - plan.tasks[0, 1])
    return tuple(scratch(max(rows, 1), width, dtype) for width, dtype in shapes)


def forward(
    y: Array, saved: Array, outputs: Array, weights: Weights, x: Array, experts: Array, gates: Array
) -> None:
    """Fills y [T, D] and, if it has any rows, the pre-activations saved [rows, 2, F].

    outputs [rows, D] is float32 scratch.
    """
    _, d_model, width = weights[0].shape
    plan = schedule(experts, weights[0].shape, len(outputs))

    def worker(counter: Array) -> None:
        buffers = _buffers(plan, (d_model, x.dtype), *[(width, np.float32)] * 2, (width, x.dtype))
        work = workspace(1, x.dtype)
        _forward_tasks(counter, plan, weights, x, gates.ravel(), outputs, saved, buffers, work)

    share_work(worker, plan.threads)
    sum_by_token(y, outputs, plan)


def backward(
    d_weights: Weights, dx: Array, d_gates: Array, d_inputs: Array,
    weights: Weights, x: Array, experts: Array, gates: Array, saved: Array, dy: Array,
) -> None:  # fmt: skip
    """Fills the gradients of the weights, x and gates. d_inputs [rows, D] is float32 scratch."""
    _, d_model, width = weights[0].shape
    plan = schedule(experts, weights[0].shape, len(d_inputs))
    owners = np.sort(plan.tasks[plan.tasks[:, 3] >= 0, 0])
    parts = np.empty((len(owners), 3, d_model * width), np.float32)
    d_gates.fill(0)

    def worker(counter: Array) -> None:
        shapes = [(d_model, x.dtype)] * 2 + [(width, np.float32)] + [(width, x.dtype)] * 3
        _backward_tasks(
            counter, plan, weights, x, gates.ravel(), saved, dy, d_weights, d_inputs,
            d_gates.ravel(), parts, _buffers(plan, *shapes), np.empty(parts.shape[1:], np.float32),
            workspace(max(d_model, width), x.dtype),
        )  # fmt: skip

    share_work(worker, plan.threads)
    if len(owners):
        share_work(lambda counter: _sum_parts(counter, d_weights, parts, owners), plan.threads)
    sum_by_token(dx, d_inputs, plan)
