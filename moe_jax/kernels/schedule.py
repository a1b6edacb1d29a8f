"""Sorts assignments by expert, cuts them into tasks for threads, and sums results by token."""

from typing import NamedTuple

import numpy as np

from moe_jax.kernels.runtime import kernel, share_work, take_next, threads_for
from moe_jax.kernels.scalar import narrow

_MIN_TASK_ROWS = 192  # Fewer would not repay another pass over the expert's weights.
_TOKENS_PER_TASK = 64


class Schedule(NamedTuple):
    """Who computes what. A *slot* is token · K + choice; a *row* is a place in expert order.

    Attributes:
        slots: [rows] the slot of each row.
        rows: [T, K] the row of each slot, or -1 if it is skipped.
        tasks: [N, 4] expert, first row, end row and part, longest first. A busy expert is cut into
            several tasks, whose parts are numbered in expert order. Other tasks have part -1.
        threads: how many threads the work is worth.
    """

    slots: np.ndarray
    rows: np.ndarray
    tasks: np.ndarray
    threads: int


@kernel
def _sort(experts: np.ndarray, ends: np.ndarray, slots: np.ndarray, rows: np.ndarray) -> None:
    for expert in experts:
        if 0 <= expert < len(ends):
            ends[expert] += 1
    start = 0
    for expert in range(len(ends)):
        start, ends[expert] = start + ends[expert], start
    for slot in range(len(experts)):
        expert, rows[slot] = experts[slot], -1
        if 0 <= expert < len(ends) and ends[expert] < len(slots):
            slots[ends[expert]], rows[slot] = slot, ends[expert]
        if 0 <= expert < len(ends):
            ends[expert] += 1


@kernel
def _cut(ends: np.ndarray, max_rows: int, tasks: np.ndarray) -> int:
    count = start = part = 0
    for expert in range(len(ends)):
        size = ends[expert] - start
        pieces = max(1, -(-size // max_rows))
        for piece in range(pieces):
            tasks[count, 0] = expert
            tasks[count, 1] = start + size * piece // pieces
            tasks[count, 2] = start + size * (piece + 1) // pieces
            tasks[count, 3] = part + piece if pieces > 1 else -1
            count += 1
        part += pieces if pieces > 1 else 0
        start = ends[expert]
    return count


def schedule(experts: np.ndarray, weights_shape: tuple[int, ...], max_rows: int) -> Schedule:
    """Plans the work for experts [T, K], of which at most `max_rows` are not skipped."""
    num_experts, d_model, d_expert = weights_shape
    ends = np.zeros(num_experts, np.int64)
    slots, rows = np.empty(max_rows, np.int64), np.empty(experts.shape, np.int64)
    _sort(experts.reshape(-1), ends, slots, rows.reshape(-1))
    ends = np.minimum(ends, max_rows)

    # Reading an expert's weights costs about as much as multiplying sixteen rows by them.
    total = int(ends[-1])
    threads = threads_for((total + 16 * min(total, num_experts)) * 3 * d_model * d_expert)
    shares = 2 * threads - 1
    tasks = np.empty((num_experts + shares, 4), np.int64)
    tasks = tasks[: _cut(ends, max(_MIN_TASK_ROWS, -(-total // shares)), tasks)]
    return Schedule(slots, rows, tasks[np.argsort(tasks[:, 1] - tasks[:, 2])], threads)


@kernel
def _sum_rows(
    counter: np.ndarray, out: np.ndarray, values: np.ndarray, rows: np.ndarray, total: np.ndarray
) -> None:
    while True:
        first = take_next(counter) * _TOKENS_PER_TASK
        if first >= len(out):
            return
        for token in range(first, min(first + _TOKENS_PER_TASK, len(out))):
            total[:] = 0
            for row in rows[token]:
                if row >= 0:
                    for j in range(len(total)):
                        total[j] += values[row, j]
            for j in range(len(total)):
                out[token, j] = narrow(total[j], out)


def sum_by_token(out: np.ndarray, values: np.ndarray, plan: Schedule) -> None:
    """out [T, D] = each token's rows of values [rows, D], summed in an order that never varies."""

    def worker(counter: np.ndarray) -> None:
        _sum_rows(counter, out, values, plan.rows, np.empty(out.shape[1], np.float32))

    share_work(worker, threads_for(16 * values.size))
