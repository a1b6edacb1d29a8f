"""Attention over a paged cache in float32, a page at a time, with a running softmax.

q and y are [key heads, T, G, head], for G query heads to a key head. q is already scaled. The
other arrays are those of `moe_jax.model.mixers.paged`.

If there are too few tokens and heads for all threads, each token's pages are split into parts too.
"""

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels.cpu.attention import exponentiate, scale_row
from moe_jax.kernels.cpu.host import Call, host_call, padded, unpack
from moe_jax.kernels.cpu.matmul import matmul, workspace
from moe_jax.kernels.cpu.runtime import ceil_divide
from moe_jax.kernels.cpu.scalar import ONE, exp
from moe_jax.kernels.cpu.team import TASK, claim, threads_for

_BLOCK_QUERIES = 128
_FEW_TOKENS = 32  # So few are mostly of as many sequences, and then each is a task.
_TASKS_PER_THREAD = 2
_LOWEST = np.finfo(np.float32).min


def _attend(call: Call) -> None:
    team, (y, log_totals), (scores, tops, totals, work), arguments = unpack(call)
    q, keys, values, (sequences, positions, pages), window = arguments
    parts, heads, tokens, group, size = y.shape
    page_size = keys.shape[2]
    block = len(scores) // group
    while claim(team, parts * heads * ceil_divide(tokens, block)):
        rest, head = divmod(team[TASK], heads)
        index, part = divmod(rest, parts)
        end = index * block
        stop = min(index * block + block, tokens)
        while end < stop:
            # A run of one sequence's tokens, which are in order.
            start = end
            end += 1
            while end < stop and sequences[end] == sequences[start]:
                end += 1
            n = (end - start) * group
            queries = q[head, start:end].reshape(n, size)
            out = y[part, head, start:end].reshape(n, size)
            for i in range(n):
                tops[i] = _LOWEST
                totals[i] = 0
                for j in range(size):
                    out[i, j] = 0
            oldest = max(0, positions[start] - window[0] + 1) // page_size
            length = positions[end - 1] + 1 if sequences[start] >= 0 else 0
            for column in range(oldest + part, ceil_divide(length, page_size), parts):
                page = pages[sequences[start], column]
                first = column * page_size
                count = min(page_size, length - first)
                matmul(scores[:n, :count], queries, keys[page, head, :count].T, False, work)
                for i in range(n):
                    own = positions[start + i // group] - first
                    top, total = exponentiate(scores[i, :count], own - window[0] + 1, own, tops[i])
                    fade = exp(tops[i] - top)
                    tops[i] = top
                    totals[i] = totals[i] * fade + total
                    scale_row(out[i], fade)
                matmul(out, scores[:n, :count], values[page, head, :count], True, work)
            logs = log_totals[part, head, start:end].reshape(n)
            for i in range(n):
                logs[i] = _LOWEST
                if totals[i] != 0:
                    logs[i] = tops[i] + np.log(totals[i])
                    scale_row(out[i], ONE / totals[i])


def attend(
    q: jax.Array, keys: jax.Array, values: jax.Array, places: tuple, window: int
) -> tuple[jax.Array, jax.Array]:
    """The output, and the log of each softmax's denominator."""
    heads, tokens, group, _ = q.shape
    block = max(1, _BLOCK_QUERIES // group) if tokens > _FEW_TOKENS else 1
    rows = group * block
    scratch = padded(rows, keys.shape[2]), padded(rows), padded(rows), workspace(q.dtype)
    threads = threads_for(q.size * 16384)  # The length is not known yet, and may be great.
    parts = -(-_TASKS_PER_THREAD * threads // (heads * -(-tokens // block))) if threads > 1 else 1
    results = tuple(jax.ShapeDtypeStruct((parts, *own), q.dtype) for own in (q.shape, q.shape[:3]))
    arguments = q, keys, values, places, jnp.int32([window])
    y, log_totals = host_call(_attend, threads, results, scratch, *arguments)
    if parts == 1:
        return y[0], log_totals[0]
    return jnp.sum(jax.nn.softmax(log_totals, 0)[..., None] * y, 0), jax.nn.logsumexp(log_totals, 0)
