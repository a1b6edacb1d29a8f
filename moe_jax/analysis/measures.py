"""What a trace says about a router. L MoE layers of E experts, K chosen for each token."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from moe_jax import routing
from moe_jax.analysis.trace import Trace
from moe_jax.offload.loading import Loaded
from moe_jax.offload.residency import Residency, assign_tiers
from moe_jax.offload.store import expert_outputs, mean_cosines

DISTANCES = (1, 2, 4, 8, 16, 32)
_COMMON_TOKENS = 500
_MIN_OCCURRENCES = 8
_SIMULATED_CHOICES = 20_000  # Of one token in one layer.
_STRETCH = 64
_PROBES = 128
_PROBE_VALUES = 1 << 24


def _count(groups: np.ndarray, size: int, experts: np.ndarray, num_experts: int) -> np.ndarray:
    """[size, L, E] assignments among experts [N, L, K], by each token's group."""
    layers = experts.shape[1]
    cells = groups[:, None, None].astype(int) * layers + np.arange(layers)[:, None]
    keys = cells * num_experts + experts
    counts = np.bincount(keys[experts >= 0], minlength=size * layers * num_experts)
    return counts.reshape(size, layers, -1)


def count_load(experts: np.ndarray, num_experts: int) -> np.ndarray:
    """[L, E] assignments among experts [N, L, K]."""
    return _count(np.zeros(len(experts), int), 1, experts, num_experts)[0]


def domain_load(trace: Trace) -> np.ndarray:
    """[domains, L, E] how many tokens each expert got."""
    counts = (
        _count(part.domain, len(trace.domains), part.experts, trace.num_experts) for part in trace
    )
    return np.asarray(sum(counts))


def domain_sizes(trace: Trace) -> np.ndarray:
    """[domains] how many tokens each has."""
    return np.asarray(sum(np.bincount(part.domain, minlength=len(trace.domains)) for part in trace))


class Vocabulary(NamedTuple):
    tokens: np.ndarray  # [V] the most common tokens that are not rare
    load: np.ndarray  # [V, L, E]
    counts: np.ndarray  # [V] how often each occurs


def vocabulary_load(trace: Trace) -> Vocabulary:
    counts: collections.Counter[int] = collections.Counter()
    for part in trace:
        counts.update(part.token.tolist())
    tokens = np.array(
        sorted(t for t, n in counts.most_common(_COMMON_TOKENS) if n >= _MIN_OCCURRENCES), int
    )
    load = np.zeros((len(tokens), len(trace.layers), trace.num_experts), int)
    for part in trace if len(tokens) else ():
        common = np.isin(part.token, tokens)
        load += _count(
            tokens.searchsorted(part.token[common]),
            len(tokens),
            part.experts[common],
            trace.num_experts,
        )
    return Vocabulary(tokens, load, np.array([counts[token] for token in tokens], int))


def specialisation(load: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """[L] for the load [groups, L, E] of groups with `sizes` tokens: how often an expert chosen
    for one token is also chosen for another token of its group. It is 1 if the group decides the
    routing, and about K / E if the group says nothing.

    Pairs of distinct tokens are counted, so small groups do not inflate it. Groups weigh by size.
    """
    load = load[sizes > 1]
    others = sizes[sizes > 1, None] - 1
    with np.errstate(invalid="ignore"):  # With no group of two tokens there is no answer.
        return ((load * (load - 1.0)).sum(-1) / others).sum(0) / load.sum((0, 2))


def chance_overlap(load: np.ndarray, tokens: int) -> np.ndarray:
    """[L] how often an expert chosen for one token is chosen for any other, under load [L, E]."""
    return specialisation(load[None], np.array([tokens]))


def coactivation(trace: Trace) -> np.ndarray:
    """[L, E, E] the share of expert i's tokens that expert j also got. The diagonal is NaN."""
    size = trace.num_experts
    pairs = np.zeros((len(trace.layers), size, size), np.float32)
    for part in trace:
        for layer, experts in enumerate(part.experts.swapaxes(0, 1)):
            keys = experts[:, :, None] * size + experts[:, None]
            both_used = (experts[:, :, None] >= 0) & (experts[:, None] >= 0)
            pairs[layer] += np.bincount(keys[both_used], minlength=size * size).reshape(size, size)
    pairs /= np.maximum(pairs.diagonal(axis1=1, axis2=2), 1)[..., None]
    pairs[:, np.arange(size), np.arange(size)] = np.nan
    return pairs


def shared_experts(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[L] the share of all experts in a [N, L, K] that the same token has in b too."""
    is_shared = (a[..., :, None] == b[..., None, :]).any(-1) & (a >= 0)
    return is_shared.sum((0, 2)) / np.maximum((a >= 0).sum((0, 2)), 1)


def locality(trace: Trace) -> np.ndarray:
    """[distances, L] the share of a token's experts that the token DISTANCES earlier had too."""
    sums, counts = np.zeros((2, len(DISTANCES), len(trace.layers)))
    for part in trace:
        for index, gap in enumerate(DISTANCES):
            later = gap + np.flatnonzero(part.window[gap:] == part.window[:-gap])
            experts = part.experts[later]
            used = (experts >= 0).sum((0, 2))
            sums[index] += used * shared_experts(experts, part.experts[later - gap])
            counts[index] += used
    return sums / np.where(counts, counts, np.nan)


def _stretches(trace: Trace) -> np.ndarray:
    """[N, L, K] the experts of short stretches of tokens, spread evenly over the trace."""
    stride = max(1, round(trace.tokens * len(trace.layers) / _SIMULATED_CHOICES))
    kept = []
    first = 0
    for part in trace:
        kept.append(part.experts[(first + np.arange(len(part.token))) // _STRETCH % stride == 0])
        first += len(part.token)
    return np.concatenate(kept)


def hit_rates(trace: Trace, load: np.ndarray, slots: Iterable[int]) -> list[tuple[float, float]]:
    """For each number of slots, the share of experts that would be in memory when decoding needs
    them: in the cache, and if the most used were kept for good."""
    experts = _stretches(trace)
    keys = experts + trace.num_experts * np.arange(len(trace.layers))[:, None]
    is_used = experts >= 0
    uses = max(1, int(is_used.sum()))
    wanted = [
        [row[own] for row, own in zip(*token, strict=True)]
        for token in zip(keys, is_used, strict=True)
    ]

    def simulate(count: int) -> tuple[float, float]:
        cache = Residency(assign_tiers(load, count))
        misses = 0
        fixed = float(np.sum(cache.slot[keys[is_used]] >= 0) / uses)
        for token in wanted:
            cache.next_step()
            for layer in token:
                cache.note_use(layer)
                misses += len(cache.admit(layer))
        return 1 - misses / uses, fixed

    return [simulate(count) for count in slots]


def output_similarity(loaded: Loaded, number: int, inputs: np.ndarray) -> np.ndarray:
    """[E, E] the mean cosine between two experts' outputs for the same inputs [N, D], in the MoE
    layer of that `number`."""
    count = loaded.model.moe.num_experts
    probes = inputs[:_PROBES].astype(np.float32)
    step = max(1, _PROBE_VALUES // (count * inputs.shape[1]))
    total = np.zeros((count, count))
    for x in np.array_split(probes, -(-len(probes) // step)):
        total += len(x) * mean_cosines(expert_outputs(loaded, number, range(count), x))
    return total / len(probes)


def layer_health(load: np.ndarray, tokens: int) -> dict[str, np.ndarray]:
    """The measures that training logs, each [L], for the load of that many tokens."""
    return {
        "entropy": np.asarray(routing.entropy(load)),
        "imbalance": np.asarray(routing.imbalance(load)),
        "dead_experts": np.asarray(routing.dead_experts(load)),
        "collapsed": np.asarray(routing.collapsed(load, load.sum(-1) / tokens)),
    }
