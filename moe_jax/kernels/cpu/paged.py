"""Attention over a paged cache in float32, a page at a time, with a running softmax.

q and y are [key heads, T, G, head], for G query heads to a key head. q is already scaled. The
other arrays are those of `moe_jax.model.mixers.paged`.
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
_LOWEST = np.finfo(np.float32).min


def _attend(call: Call) -> None:
    team, (y,), (scores, tops, totals, work), arguments = unpack(call)
    q, keys, values, (sequences, positions, pages), window = arguments
    heads, tokens, group, size = q.shape
    page_size = keys.shape[2]
    block = len(scores) // group
    while claim(team, heads * ceil_divide(tokens, block)):
        index, head = divmod(team[TASK], heads)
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
            out = y[head, start:end].reshape(n, size)
            for i in range(n):
                tops[i] = _LOWEST
                totals[i] = 0
                for j in range(size):
                    out[i, j] = 0
            if sequences[start] < 0:
                continue
            oldest = max(0, positions[start] - window[0] + 1)
            length = positions[end - 1] + 1
            for first in range(oldest - oldest % page_size, length, page_size):
                page = pages[sequences[start], first // page_size]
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
            for i in range(n):
                scale_row(out[i], ONE / totals[i])


def attend(
    q: jax.Array, keys: jax.Array, values: jax.Array, places: tuple, window: int
) -> jax.Array:
    _, tokens, group, _ = q.shape
    # Few tokens are of as many sequences, and then each is a task.
    rows = group * (max(1, _BLOCK_QUERIES // group) if tokens > 32 else 1)
    scratch = padded(rows, keys.shape[2]), padded(rows), padded(rows), workspace(q.dtype)
    threads = threads_for(q.size * 16384)  # The length is not known yet, and may be great.
    (y,) = host_call(_attend, threads, (q,), scratch, q, keys, values, places, jnp.int32([window]))
    return y
