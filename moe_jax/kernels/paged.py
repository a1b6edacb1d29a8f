"""Attention over a paged cache in float32, a page at a time, with a running softmax.

q and y are [key heads, T, G, head], for G query heads to a key head. q is already scaled. The
other arrays are those of `moe_jax.model.cache`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels.attention import exponentiate, scale_row
from moe_jax.kernels.host import host_call, padded, unpack
from moe_jax.kernels.matmul import matmul, workspace
from moe_jax.kernels.runtime import ceil_divide
from moe_jax.kernels.scalar import ONE, exp
from moe_jax.kernels.team import TASK, claim, threads_for

_BLOCK_QUERIES = 128
_LOWEST = np.finfo(np.float32).min


def _attend(call: Any) -> None:
    team, (y,), (scores, tops, totals, work), arguments = unpack(call)
    q, keys, values, (sequences, positions, pages), window = arguments
    heads, tokens, group, size = q.shape
    page_size, block = keys.shape[2], len(scores) // group
    while claim(team, heads * ceil_divide(tokens, block)):
        index, head = divmod(team[TASK], heads)
        end, stop = index * block, min(index * block + block, tokens)
        while end < stop:
            start, end = end, end + 1  # A run of one sequence's tokens, which are in order.
            while end < stop and sequences[end] == sequences[start]:
                end += 1
            n = (end - start) * group
            queries, out = q[head, start:end].reshape(n, size), y[head, start:end].reshape(n, size)
            for i in range(n):
                tops[i], totals[i] = _LOWEST, 0
                for j in range(size):
                    out[i, j] = 0
            if sequences[start] < 0:
                continue
            oldest, length = max(0, positions[start] - window[0] + 1), positions[end - 1] + 1
            for first in range(oldest - oldest % page_size, length, page_size):
                page = pages[sequences[start], first // page_size]
                count = min(page_size, length - first)
                matmul(scores[:n, :count], queries, keys[page, head, :count].T, False, work)
                for i in range(n):
                    own = positions[start + i // group] - first
                    top, total = exponentiate(scores[i, :count], own - window[0] + 1, own, tops[i])
                    fade = exp(tops[i] - top)
                    tops[i], totals[i] = top, totals[i] * fade + total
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
    return host_call(_attend, threads, (q,), scratch, q, keys, values, places, jnp.int32([window]))[
        0
    ]
