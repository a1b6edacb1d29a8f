"""The gated delta rule in float32, a token at a time, on states where they lie in their store.

The arrays are those of `moe_jax.model.mixers.delta_rule`. A task is one head of one run, whose
state then stays in the core's cache.
"""

import jax
import numpy as np

from moe_jax.kernels.cpu.host import Call, Updated, host_call, padded, unpack
from moe_jax.kernels.cpu.runtime import helper
from moe_jax.kernels.cpu.scalar import Float, exp
from moe_jax.kernels.cpu.team import TASK, claim, threads_for

Array = np.ndarray

_ROWS = 4  # Of a state that are read together, so that their sums are stored a quarter as often.


@helper
def _recall(out: Array, state: Array, probe: Array) -> None:
    """out = stateᵀ · probe"""
    for j in range(len(out)):
        out[j] = 0
    whole = len(state) - len(state) % _ROWS
    for i in range(0, whole, _ROWS):
        a, b, c, d = probe[i], probe[i + 1], probe[i + 2], probe[i + 3]
        for j in range(len(out)):
            first_two = a * state[i, j] + b * state[i + 1, j]
            out[j] += first_two + c * state[i + 2, j] + d * state[i + 3, j]
    for i in range(whole, len(state)):
        for j in range(len(out)):
            out[j] += probe[i] * state[i, j]


@helper
def _update(state: Array, decay: Float, key: Array, error: Array) -> None:
    for i in range(len(state)):
        row = state[i]
        own = key[i]
        for j in range(len(row)):
            row[j] = decay * row[j] + own * error[j]


@helper
def _begin(state: Array, store: Array, source: int, head: int) -> None:
    flat = state.reshape(state.size)
    if source < 0:
        flat[:] = 0
        return
    earlier = store[source, head].reshape(state.size)
    for j in range(len(flat)):
        flat[j] = earlier[j]


def _extend(call: Call) -> None:
    team, (y, store), (scratch,), (tokens, runs) = unpack(call)
    queries, keys, values, log_decays, strengths = tokens
    firsts, ends, sources, targets = runs
    heads = y.shape[1]
    error = scratch[: y.shape[2]]
    used = 0
    for end in ends:
        used = max(used, end)
    while claim(team, len(firsts) * heads):
        run, head = divmod(team[TASK], heads)
        if run == 0:
            y[used:, head] = 0  # Padding.
        if targets[run] < 0:
            continue
        state = store[targets[run], head]
        _begin(state, store, sources[run], head)
        for t in range(firsts[run], ends[run]):
            decay = exp(log_decays[t, head])
            _recall(error, state, keys[t, head])
            for j in range(len(error)):
                error[j] = strengths[t, head] * (values[t, head, j] - decay * error[j])
            _update(state, decay, keys[t, head], error)
            _recall(y[t, head], state, queries[t, head])


def extend(tokens: tuple, store: jax.Array, runs: tuple) -> tuple[jax.Array, jax.Array]:
    values = tokens[2]
    threads = threads_for(8 * values.size * store.shape[2])
    results = values, Updated(store)
    return host_call(_extend, threads, results, (padded(values.shape[2]),), tokens, runs)
