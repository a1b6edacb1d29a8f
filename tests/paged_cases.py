"""Steps of paged attention in bfloat16, with their dense float64 results."""

import jax.numpy as jnp
import numpy as np

from moe_jax.model.mixers import PAGE_SIZE, Places, State

# Each sequence's cached and new tokens; the step's size; KV heads, group and head size; the window.
CASES = {
    "one token": ([(300, 1)], 1, (2, 8, 128), 1 << 30),
    "decode at the edges of pages": ([(127, 1), (128, 1), (0, 1)], 4, (1, 3, 64), 1 << 30),
    "prefill beside decode, in a window": ([(400, 1), (120, 37), (0, 20)], 64, (2, 2, 64), 150),
    "long sequences with large heads": ([(2500, 9), (700, 1)], 16, (1, 1, 256), 1 << 30),
}


def paged_case(lengths, tokens, heads, window):
    kv_heads, group, size = heads
    rng = np.random.default_rng(0)
    counts = [-(-(cached + new) // PAGE_SIZE) for cached, new in lengths]
    free = list(rng.permutation(sum(counts) + 2))
    stores = np.full((2, len(free), kv_heads, PAGE_SIZE, size), np.nan, jnp.bfloat16)
    table = np.full((len(lengths) + 1, max(counts) + 1), -1, np.int32)
    q = (3 * size**-0.5 * rng.normal(size=(tokens, kv_heads * group, size))).astype(jnp.bfloat16)
    expected = np.zeros(q.shape)
    sequences = []
    positions = []
    for row, (cached, new) in zip(range(len(lengths), 0, -1), lengths, strict=True):
        own = rng.normal(size=(2, cached + new, kv_heads, size)).astype(jnp.bfloat16)
        for position in range(cached + new):
            column, place = divmod(position, PAGE_SIZE)
            if place == 0:
                table[row, column] = free.pop()
            stores[:, table[row, column], :, place] = own[:, position]
        for position in range(cached, cached + new):
            seen = own[:, max(0, position + 1 - window) : position + 1]
            keys, values = np.float64(seen).repeat(group, axis=2)
            weights = np.exp(np.einsum("hd,shd->hs", np.float64(q[len(positions)]), keys))
            weights /= weights.sum(1, keepdims=True)
            expected[len(positions)] = np.einsum("hs,shd->hd", weights, values)
            sequences.append(row)
            positions.append(position)
    padding = (0, tokens - len(positions))
    places = Places(
        np.pad(np.int32(sequences), padding, constant_values=-1),
        np.pad(np.int32(positions), padding),
        table,
    )
    return (q, State(tuple(stores), ()), places), window, expected
