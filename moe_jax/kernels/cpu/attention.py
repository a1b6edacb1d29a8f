"""Causal attention in float32, a block of queries at a time, so that S × S is never stored.

q and y are [B, H, S, head]; k and v are [B, key heads, S, head]. q is already scaled. A query sees
the keys from its entry in `firsts` [B, S], which never falls along a row, up to its own. `sinks`
[H] are one more logit in each head's softmax.
"""

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels.cpu.host import Call, host_call, padded, unpack
from moe_jax.kernels.cpu.matmul import Workspace, matmul, workspace
from moe_jax.kernels.cpu.runtime import helper
from moe_jax.kernels.cpu.scalar import ONE, Float, add_in_any_order, exp, maximum
from moe_jax.kernels.cpu.team import TASK, claim, threads_for

_BLOCK_QUERIES = 64

Array = np.ndarray


@helper
def exponentiate(
    row: Array, first: int, last: int, top: np.float32
) -> tuple[np.float32, np.float32]:
    """Turns the scores from `first` to `last` into exp(score - top), and the others into 0.

    `top` is first raised to the largest of them. Returns it, and the row's sum.
    """
    total = np.float32(0)
    # Every loop runs over the whole row, which spares it a scalar tail.
    for j in range(len(row)):
        row[j] = row[j] if (first <= j) & (j <= last) else np.float32(-np.inf)
        top = maximum(top, row[j])
    for j in range(len(row)):
        row[j] = exp(row[j] - top)
        total = add_in_any_order(total, row[j])
    return top, total


@helper
def scale_row(row: Array, scale: np.float32) -> None:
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
def _probabilities(
    probs: Array, sunk: Array, q: Array, k: Array, sink: Float, firsts: Array, work: Workspace
) -> None:
    """Attention weights of queries q, which stand at the last positions of the keys k. `sunk` gets
    the sink's. The first query sees all of the keys before it."""
    matmul(probs[: len(q), : len(k)], q, k.T, False, work)
    for i in range(len(q)):
        own = len(k) - len(q) + i
        row = probs[i, : len(k)]
        top, total = exponentiate(row, firsts[i] - firsts[0], own, maximum(row[own], sink))
        weight = exp(sink - top)
        scale_row(row, ONE / (total + weight))
        sunk[i] = weight / (total + weight)


def _forward(call: Call) -> None:
    team, (y, sunk), (probs, work), (q, k, v, sinks, firsts) = unpack(call)
    batch, heads, length, _ = q.shape
    while claim(team, batch * heads):
        row, head = divmod(team[TASK], heads)
        key_head = head * k.shape[1] // heads
        for start in range(0, length, len(probs)):
            end = min(start + len(probs), length)
            own_firsts = firsts[row, start:end]
            seen = slice(own_firsts[0], end)
            keys = k[row, key_head][seen]
            values = v[row, key_head][seen]
            block = row, head, slice(start, end)
            _probabilities(probs, sunk[block], q[block], keys, sinks[head], own_firsts, work)
            matmul(y[row, head, start:end], probs[: end - start, : len(keys)], values, False, work)


def _backward(call: Call) -> None:
    team, (dq, dk, dv), (probs, d_probs, sunk, work), (q, k, v, sinks, firsts, dy) = unpack(call)
    batch, heads, length, _ = q.shape
    while claim(team, batch * heads):
        row, head = divmod(team[TASK], heads)
        key_head = head * k.shape[1] // heads
        dk[row, head] = 0
        dv[row, head] = 0
        for start in range(0, length, len(probs)):
            end = min(start + len(probs), length)
            own_firsts = firsts[row, start:end]
            seen = slice(own_firsts[0], end)
            queries = q[row, head, start:end]
            d_out = dy[row, head, start:end]
            keys = k[row, key_head][seen]
            values = v[row, key_head][seen]
            n = len(keys)
            weights = probs[: end - start, :n]
            d_scores = d_probs[: end - start, :n]
            _probabilities(probs, sunk, queries, keys, sinks[head], own_firsts, work)
            matmul(dv[row, head][seen], weights.T, d_out, True, work)
            matmul(d_scores, d_out, values.T, False, work)
            for i in range(end - start):
                _softmax_backward(d_probs[i, :n], probs[i, :n])
            matmul(dq[row, head, start:end], d_scores, keys, False, work)
            matmul(dk[row, head][seen], d_scores.T, queries, True, work)


def _arguments(
    q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None, firsts: jax.Array
) -> tuple[jax.Array, ...]:
    logits = jnp.full(q.shape[1], -jnp.inf, jnp.float32) if sinks is None else sinks
    return q, k, v, logits, firsts


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None, firsts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """y, and the weight [B, H, S] that each query gives its sink."""
    scratch = padded(_BLOCK_QUERIES, q.shape[2]), workspace(q.dtype)
    threads = threads_for(q.size * q.shape[2])
    results = q, jax.ShapeDtypeStruct(q.shape[:3], q.dtype)
    return host_call(_forward, threads, results, scratch, *_arguments(q, k, v, sinks, firsts))


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    sinks: jax.Array | None,
    firsts: jax.Array,
    dy: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    scratch = *[padded(_BLOCK_QUERIES, q.shape[2])] * 2, padded(_BLOCK_QUERIES), workspace(q.dtype)
    threads = threads_for(q.size * q.shape[2])
    arguments = *_arguments(q, k, v, sinks, firsts), dy
    dq, *by_query = host_call(_backward, threads, (q,) * 3, scratch, *arguments)
    dk, dv = (d.reshape(*k.shape[:2], -1, *k.shape[2:]).sum(2) for d in by_query)
    return dq, dk, dv
