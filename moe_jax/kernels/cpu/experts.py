"""The experts' forward and backward passes. A thread takes an expert and reads it in place.

Threads never add into the same memory, so results do not depend on their timing.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from moe_jax.kernels.cpu import ARRAYS_PER_MATRIX, FIRST_BIAS_COLUMN, READY, STATE_COLUMN
from moe_jax.kernels.cpu.expert_rows import (
    CHUNK_ROWS,
    activate,
    activate_backward,
    chunk_size,
    gather,
    store,
)
from moe_jax.kernels.cpu.host import Call, host_call, padded, prefer_huge_pages, unpack
from moe_jax.kernels.cpu.matmul import matmul, workspace
from moe_jax.kernels.cpu.runtime import address, ceil_divide, floats_at, helper
from moe_jax.kernels.cpu.scalar import ONE, Float
from moe_jax.kernels.cpu.schedule import (
    leave_out_non_finite,
    make_plan,
    most_parts,
    plan_shapes,
    sum_by_token,
    task_at,
)
from moe_jax.kernels.cpu.team import TASK, claim, read, threads_for, wait_for
from moe_jax.kernels.cpu.weights import (
    Matrix,
    Weights,
    kernel_argument,
    matrix_in,
    multiply,
    scratch_for,
    slice_rows,
)
from moe_jax.quantization import Weight

_SLICED_ROWS_PER_THREAD = 128  # With fewer, whole experts would not share out evenly.

Array = np.ndarray
Stacks = tuple[Weight, ...]  # gate [E, F, D], up [E, F, D], down [E, D, F]
_GATE, _UP, _DOWN = range(3)


@helper
def _matrix(weights: Weights, addresses: Array, expert: int, which: int) -> Matrix:
    """From the stacks, or else from its own place in memory."""
    if not len(addresses):
        return matrix_in(weights, which, expert)
    own = address(addresses[expert]) + 8 * ARRAYS_PER_MATRIX * which
    return matrix_in(weights, which, 0)[0], 0, (read(own), read(own + 8), read(own + 16))


@helper
def _add_bias(
    out: Array, scale: Float, biases: tuple, addresses: Array, expert: int, which: int, first: int
) -> None:
    """Adds scale times the values from `first` on of that matrix's bias, if it has one."""
    stack = biases[which]
    if not stack.shape[1]:
        return
    own = address(stack) + expert * stack.strides[0]
    if len(addresses):
        own = read(address(addresses[expert]) + 8 * (FIRST_BIAS_COLUMN + ARRAYS_PER_MATRIX * which))
    bias = floats_at(own + 4 * first, len(out))
    for j in range(len(out)):
        out[j] += scale * bias[j]


@helper
def _await(addresses: Array, expert: int) -> Float:
    """Waits until an expert has been read. Returns 1, or NaN if that failed."""
    if not len(addresses):
        return ONE
    state = read(address(addresses[expert]) + 8 * STATE_COLUMN)
    wait_for(state, READY)
    return ONE if read(state) == READY else np.float32(np.nan)


def _forward(call: Call) -> None:
    team, results, own, arguments = unpack(call)
    y, saved, norms, outputs, all_hidden, plan = results
    weights, biases, addresses, slice_sizes, curve, x, experts, gates = arguments
    inputs, gate, up, own_hidden, total, scratch = own
    width = saved.shape[2]
    d_model = x.shape[1]
    top_k = experts.shape[1]
    scales = gates.reshape(gates.size)
    prefer_huge_pages(saved)
    prefer_huge_pages(outputs)
    _, busy = make_plan(team, plan, experts)

    # With few rows, threads share each expert by slices of its outputs, first hidden, then down.
    sliced = len(all_hidden) > 0
    span = np.int64(slice_sizes[0]) if sliced else width
    slices = ceil_divide(width, span)
    while claim(team, busy * slices):
        expert, start, end, _ = task_at(plan, team[TASK] // slices)
        low = team[TASK] % slices * span
        high = min(low + span, width)
        step = chunk_size(end - start)
        sound = _await(addresses, expert)
        for first in range(start, end, step):
            slots = plan[0][first : min(first + step, end)]
            n = len(slots)
            gather(inputs, x, slots, top_k)
            for which, products in ((_GATE, gate), (_UP, up)):
                matrix = _matrix(weights, addresses, expert, which)
                multiply(products[:n, : high - low], inputs[:n, :d_model], matrix, low, scratch)
                for i in range(n):
                    _add_bias(products[i, : high - low], ONE, biases, addresses, expert, which, low)
            hidden = all_hidden[first : first + n] if sliced else own_hidden[:n]
            for i in range(n):
                activate(hidden[i, low:high], gate[i], up[i], curve, sound * scales[slots[i]])
                if len(saved):
                    store(saved[first + i, 0, low:high], gate[i])
                    store(saved[first + i, 1, low:high], up[i])
            if not sliced:
                down = _matrix(weights, addresses, expert, _DOWN)
                multiply(outputs[first : first + n, :d_model], hidden[:, :width], down, 0, scratch)

    span = np.int64(slice_sizes[1])
    slices = ceil_divide(d_model, span) if sliced else 0
    while claim(team, busy * slices):
        expert, start, end, _ = task_at(plan, team[TASK] // slices)
        low = team[TASK] % slices * span
        down = _matrix(weights, addresses, expert, _DOWN)
        hidden = all_hidden[start:end]
        multiply(outputs[start:end, low : low + span], hidden[:, :width], down, low, scratch)
    while claim(team, busy if biases[_DOWN].shape[1] else 0):
        expert, start, end, _ = task_at(plan, team[TASK])
        for row in range(start, end):
            _add_bias(outputs[row], scales[plan[0][row]], biases, addresses, expert, _DOWN, 0)
    leave_out_non_finite(team, norms, outputs, plan[1], gates)
    sum_by_token(team, y, outputs, plan[1], total)


def _backward(call: Call) -> None:
    team, results, own, (weights, curve, x, experts, gates, saved, dy) = unpack(call)
    d_weights, dx, d_gates, d_inputs, parts, plan = results
    inputs, d_outputs, d_hidden, hidden, d_gate, d_up, own_sums, total, work = own
    _, width, d_model = weights[0].shape
    top_k = experts.shape[1]
    scales = gates.reshape(gates.size)
    d_scales = d_gates.reshape(gates.size)
    for d_weight in d_weights:
        prefer_huge_pages(d_weight)
    prefer_huge_pages(d_inputs)
    while claim(team, 1):
        d_scales[:] = 0
    tasks, _ = make_plan(team, plan, experts)

    while claim(team, tasks):
        expert, start, end, part = task_at(plan, team[TASK])
        # Weight gradients are summed in float32: in place if they can be, else on the side.
        in_place = part < 0 and x.itemsize == 4
        sums = own_sums if part < 0 else parts[part]
        step = chunk_size(end - start)
        for first in range(start, end, step):
            slots = plan[0][first : min(first + step, end)]
            n = len(slots)
            gather(inputs, x, slots, top_k)
            gather(d_outputs, dy, slots, top_k)
            tokens = inputs[:n, :d_model]
            d_tokens = d_outputs[:n, :d_model]
            matmul(d_hidden[:n, :width], d_tokens, weights[2][expert], False, work)
            for i in range(n):
                slot = slots[i]
                d_scales[slot] = activate_backward(
                    d_gate[i],
                    d_up[i],
                    hidden[i],
                    d_hidden[i],
                    saved[first + i],
                    curve,
                    scales[slot],
                )
            lefts = (d_gate[:n, :width], d_up[:n, :width], d_tokens)
            rights = (tokens, tokens, hidden[:n, :width])
            for w in range(3):
                d_weight = d_weights[w][expert]
                target = d_weight.view(np.float32) if in_place else sums[w].reshape(d_weight.shape)
                matmul(target, lefts[w].T, rights[w], first > start, work)
            for w in range(2):
                matmul(d_inputs[first : first + n], lefts[w], weights[w][expert], w > 0, work)
        for w in range(3):
            flat = d_weights[w][expert].reshape(width * d_model)
            if start == end:
                flat[:] = 0
            elif part < 0 and not in_place:
                store(flat, sums[w])

    # The first task of an expert that several shared adds up their weight gradients.
    while claim(team, 3 * tasks if len(parts) else 0):
        expert, start, _, part = task_at(plan, team[TASK] // 3)
        w = team[TASK] % 3
        if part >= 0 and start == (plan[3][expert - 1] if expert else 0):
            whole = parts[part, w]
            for other in range(tasks):
                if plan[2][other, 0] == expert and plan[2][other, 3] != part:
                    piece = parts[plan[2][other, 3], w]
                    for j in range(len(whole)):
                        whole[j] += piece[j]
            store(d_weights[w][expert].reshape(len(whole)), whole)
    sum_by_token(team, dx, d_inputs, plan[1], total)


def _threads(num_experts: int, width: int, d_model: int, rows: int) -> int:
    # Reading an expert's weights costs about as much as multiplying sixteen rows by them.
    return threads_for((rows + 16 * min(rows, num_experts)) * 3 * d_model * width)


def forward(
    rows: int,
    arrays: Stacks,
    curve: jax.Array,
    x: jax.Array,
    experts: jax.Array,
    gates: jax.Array,
    save: bool,
    guard: bool = False,
    addresses: jax.Array | Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """y [T, D]; with rows only if `save`, the pre-activations [rows, 2, F]; and only with `guard`,
    the norm of each slot's output [T, K]. Those that are not finite are then left out of y.

    At most `rows` slots are not skipped. `arrays` are the matrices, and then any biases. A float32
    x may meet 16-bit or quantised ones. With the `addresses` of an `InPlace` provider, they are
    stacks of no experts.
    """
    weights = arrays[:3]
    biases = tuple(own.astype(np.float32) for own in arrays[3:] or [np.zeros((0, 0))] * 3)
    num_experts = len(weights[0] if addresses is None else addresses)
    width = weights[0].shape[1]
    d_model = x.shape[1]
    threads = _threads(num_experts, width, d_model, rows)
    chunk = min(rows, CHUNK_ROWS)
    sliced = threads > 1 and rows < _SLICED_ROWS_PER_THREAD * threads
    busy = min(rows, num_experts)
    slice_sizes = [
        slice_rows(busy * out, depth, rows // busy, threads)
        for out, depth in ((width, d_model), (d_model, width))
    ]
    results = (
        x,
        ShapeDtypeStruct((rows if save else 0, 2, width), x.dtype),
        ShapeDtypeStruct((len(x) if guard else 0, experts.shape[1]), jnp.float32),
        ShapeDtypeStruct((rows, d_model), jnp.float32),
        padded(rows if sliced else 0, width, dtype=x.dtype),
        plan_shapes(experts, num_experts, rows, threads),
    )
    scratch = (
        padded(chunk, d_model, dtype=x.dtype),
        *[padded(chunk, width)] * 2,
        padded(chunk, width, dtype=x.dtype),
        padded(d_model),
        scratch_for(max(d_model, width)),
    )
    addresses = np.zeros((0, 1), np.uint32) if addresses is None else addresses
    matrices = kernel_argument(weights, x.dtype), biases, addresses, jnp.int32(slice_sizes)
    return host_call(_forward, threads, results, scratch, *matrices, curve, x, experts, gates)[:3]


def backward(
    weights: Stacks,
    curve: jax.Array,
    x: jax.Array,
    experts: jax.Array,
    gates: jax.Array,
    saved: jax.Array,
    dy: jax.Array,
) -> tuple[Stacks, jax.Array, jax.Array]:
    """The gradients of the weights, x and gates. All but the gates have one dtype."""
    num_experts, width, d_model = weights[0].shape
    rows = len(saved)
    threads = _threads(num_experts, width, d_model, rows)
    chunk = min(rows, CHUNK_ROWS)
    results = (
        *(weights, x, gates),
        ShapeDtypeStruct((rows, d_model), jnp.float32),
        ShapeDtypeStruct((most_parts(rows, threads), 3, width * d_model), jnp.float32),
        plan_shapes(experts, num_experts, rows, threads),
    )
    scratch = (
        *[padded(chunk, d_model, dtype=x.dtype)] * 2,
        padded(chunk, width),
        *[padded(chunk, width, dtype=x.dtype)] * 3,
        ShapeDtypeStruct((3, 0 if x.itemsize == 4 else width * d_model), jnp.float32),
        padded(d_model),
        workspace(x.dtype, max(d_model, width)),
    )
    arguments = weights, curve, x, experts, gates, saved, dy
    return host_call(_backward, threads, results, scratch, *arguments)[:3]
