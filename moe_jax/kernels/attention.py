"""Causal attention in float32, a block of queries at a time, so that S × S is never stored.

q and y are [B, H, S, head]; k and v are [B, key heads, S, head]. q is already scaled.
"""

import numpy as np

from moe_jax.kernels.matmul import Workspace, matmul, workspace
from moe_jax.kernels.runtime import helper, kernel, scratch, share_work, take_next, threads_for
from moe_jax.kernels.scalar import ONE, add_in_any_order, exp, maximum

_BLOCK_QUERIES = 64

Array = np.ndarray


@helper
def _softmax(row: Array, visible: int) -> None:
    """Turns a row's first `visible` scores into probabilities, and the others into 0."""
    top, total = row[0], np.float32(0)
    # Every loop runs over the whole row, which spares it a scalar tail.
    for j in range(len(row)):
        row[j] = row[j] if j < visible else np.float32(-np.inf)
        top = maximum(top, row[j])
    for j in range(len(row)):
        row[j] = exp(row[j] - top)
        total = add_in_any_order(total, row[j])
    scale = ONE / total
    for j in range(len(row)):
        row[j] *= scale


@helper
def _softmax_backward(d_row: Array, row: Array) -> None:
    total = np.float32(0)
    for j in range(len(row)):
        total = add_in_any_order(total, row[j] * d_row[j])
    for j in range(len(row)):
        d_row[j] = row[j] * (d_row[j] - total)


@helper
def _probabilities(probs: Array, q: Array, k: Array, work: Workspace) -> None:
    """Attention weights of queries q, which stand at the last positions of the keys k."""
    matmul(probs[: len(q), : len(k)], q, k.T, False, work)
    for i in range(len(q)):
        _softmax(probs[i, : len(k)], len(k) - len(q) + i + 1)


@kernel
def _forward_tasks(
    counter: Array, y: Array, q: Array, k: Array, v: Array, probs: Array, work: Workspace
) -> None:
    batch, heads, length, _ = q.shape
    while True:
        row, head = divmod(take_next(counter), heads)
        if row >= batch:
            return
        key_head = head * k.shape[1] // heads
        for start in range(0, length, len(probs)):
            end = min(start + len(probs), length)
            _probabilities(probs, q[row, head, start:end], k[row, key_head, :end], work)
            weights = probs[: end - start, :end]
            matmul(y[row, head, start:end], weights, v[row, key_head, :end], False, work)


@kernel
def _backward_tasks(
    counter: Array, dq: Array, dk: Array, dv: Array, q: Array, k: Array, v: Array, dy: Array,
    probs: Array, d_probs: Array, work: Workspace,
) -> None:  # fmt: skip
    batch, heads, length, _ = q.shape
    while True:
        row, head = divmod(take_next(counter), heads)
        if row >= batch:
            return
        key_head = head * k.shape[1] // heads
        # The last block sees every key, so going backwards it is the one to overwrite dk and dv.
        for end in range(length, 0, -len(probs)):
            start, add = max(0, end - len(probs)), end < length
            queries, d_out = q[row, head, start:end], dy[row, head, start:end]
            keys, values = k[row, key_head, :end], v[row, key_head, :end]
            weights, d_scores = probs[: end - start, :end], d_probs[: end - start, :end]
            _probabilities(probs, queries, keys, work)
            matmul(dv[row, head, :end], weights.T, d_out, add, work)
            matmul(d_scores, d_out, values.T, False, work)
            for i in range(end - start):
                _softmax_backward(d_probs[i, :end], probs[i, :end])
            matmul(dq[row, head, start:end], d_scores, keys, False, work)
            matmul(dk[row, head, :end], d_scores.T, queries, add, work)


def _block(length: int) -> Array:
    return scratch(_BLOCK_QUERIES, length, np.float32)


def forward(y: Array, q: Array, k: Array, v: Array) -> None:
    def worker(counter: Array) -> None:
        _forward_tasks(counter, y, q, k, v, _block(q.shape[2]), workspace(1, np.float32))

    share_work(worker, threads_for(q.size * q.shape[2]))


def backward(dq: Array, dk: Array, dv: Array, q: Array, k: Array, v: Array, dy: Array) -> None:
    """dk and dv have a head for each query head, which the caller sums over."""

    def worker(counter: Array) -> None:
        blocks = _block(q.shape[2]), _block(q.shape[2])
        _backward_tasks(counter, dq, dk, dv, q, k, v, dy, *blocks, workspace(1, np.float32))

    share_work(worker, threads_for(q.size * q.shape[2]))
