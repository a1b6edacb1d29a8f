"""Sorts assignments by expert, cuts them into tasks for threads, and sums results by token.

A *slot* is token · K + choice; a *row* is a place in expert order. A *plan* is four arrays:

- slots [rows]: the slot of each row.
- rows [T, K]: the row of each slot, or -1 if it is skipped.
- tasks [N, 4]: expert, first row, end row and part, longest first. A busy expert is cut into
  several tasks, whose parts are numbered in expert order. Other tasks have part -1.
- ends [E + 2]: each expert's end row, then how many tasks there are and how many have rows.
"""

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels.cpu.runtime import ceil_divide, helper
from moe_jax.kernels.cpu.scalar import add_in_any_order, narrow
from moe_jax.kernels.cpu.team import TASK, claim

_MIN_TASK_ROWS = 192  # Fewer would not repay another pass over the expert's weights.
_TOKENS_PER_TASK = 32
_LEAST_GATE = np.float32(1e-15)

Array = np.ndarray
Plan = tuple[Array, Array, Array, Array]


def _shares(rows: int, threads: int) -> int:
    return max(1, min(2 * threads - 1, -(-rows // _MIN_TASK_ROWS)))


def most_parts(rows: int, threads: int) -> int:
    """How many tasks can belong to experts that are cut."""
    return 2 * _shares(rows, threads) - 2


def plan_shapes(experts: jax.Array, num_experts: int, rows: int, threads: int) -> tuple:
    """The plan for experts [T, K], of which at most `rows` are not skipped."""
    tasks = num_experts + _shares(rows, threads)
    shapes = (rows,), experts.shape, (tasks, 4), (num_experts + 2,)
    return tuple(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes)


@helper
def _sort(experts: Array, ends: Array, slots: Array, rows: Array) -> None:
    for expert in range(len(ends)):
        ends[expert] = 0
    for expert in experts:
        if 0 <= expert < len(ends):
            ends[expert] += 1
    start = 0
    for expert in range(len(ends)):
        count = ends[expert]
        ends[expert] = min(start, len(slots))
        start += count
    for slot in range(len(experts)):
        expert = experts[slot]
        rows[slot] = -1
        if 0 <= expert < len(ends) and ends[expert] < len(slots):
            slots[ends[expert]] = slot
            rows[slot] = ends[expert]
            ends[expert] += 1


@helper
def _insert(tasks: Array, count: int, task: tuple[int, int, int, int]) -> None:
    while count and tasks[count - 1, 2] - tasks[count - 1, 1] < task[2] - task[1]:
        for field in range(4):
            tasks[count, field] = tasks[count - 1, field]
        count -= 1
    for field in range(4):
        tasks[count, field] = task[field]


@helper
def make_plan(team: Array, plan: Plan, experts: Array) -> tuple[int, int]:
    """Fills the plan. Returns how many tasks it has, and how many of them have rows."""
    slots, rows, tasks, ends = plan
    num_experts = len(ends) - 2
    while claim(team, 1):
        _sort(experts.reshape(experts.size), ends[:num_experts], slots, rows.reshape(rows.size))
        share = ceil_divide(np.int64(ends[num_experts - 1]), len(tasks) - num_experts)
        count = busy = start = part = 0
        for expert in range(num_experts):
            size = ends[expert] - start
            pieces = max(1, ceil_divide(size, max(_MIN_TASK_ROWS, share)))
            for piece in range(pieces):
                first = start + size * piece // pieces
                end = start + size * (piece + 1) // pieces
                _insert(tasks, count, (expert, first, end, part + piece if pieces > 1 else -1))
                count += 1
                if size > 0:
                    busy += 1
            start += size
            if pieces > 1:
                part += pieces
        ends[num_experts] = count
        ends[num_experts + 1] = busy
    return np.int64(ends[num_experts]), np.int64(ends[num_experts + 1])  # type: ignore[return-value]


@helper
def task_at(plan: Plan, index: int) -> tuple[int, int, int, int]:
    task = plan[2][index]
    return np.int64(task[0]), np.int64(task[1]), np.int64(task[2]), np.int64(task[3])  # type: ignore[return-value]


@helper
def leave_out_non_finite(
    team: Array, norms: Array, values: Array, rows: Array, gates: Array
) -> None:
    """Fills norms [T, K] from the gated values [rows, D], and skips slots where they overflow."""
    while claim(team, ceil_divide(len(norms), _TOKENS_PER_TASK)):
        first = team[TASK] * _TOKENS_PER_TASK
        for token in range(first, min(first + _TOKENS_PER_TASK, len(norms))):
            for slot in range(norms.shape[1]):
                row = rows[token, slot]
                squares = np.float32(0)
                for j in range(values.shape[1] if row >= 0 else 0):
                    squares = add_in_any_order(squares, values[row, j] * values[row, j])
                norms[token, slot] = np.sqrt(squares) / max(abs(gates[token, slot]), _LEAST_GATE)
                if not squares < np.inf:
                    rows[token, slot] = -1


@helper
def sum_by_token(team: Array, out: Array, values: Array, rows: Array, total: Array) -> None:
    """out [T, D] = each token's rows of values [rows, D], summed in an order that never varies."""
    width = out.shape[1]
    while claim(team, ceil_divide(len(out), _TOKENS_PER_TASK)):
        first = team[TASK] * _TOKENS_PER_TASK
        for token in range(first, min(first + _TOKENS_PER_TASK, len(out))):
            for j in range(width):
                total[j] = 0
            for row in rows[token]:
                if row >= 0:
                    for j in range(width):
                        total[j] += values[row, j]
            for j in range(width):
                out[token, j] = narrow(total[j], out)
