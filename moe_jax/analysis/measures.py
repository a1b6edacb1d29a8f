"""What a trace says about a router. L MoE layers of E experts, K chosen for each token."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from moe_jax import routing
from moe_jax.analysis.trace import Trace
from moe_jax.inference.loading import Loaded
from moe_jax.inference.residency import Residency, assign_tiers
from moe_jax.inference.store import expert_outputs, mean_cosines

DISTANCES = (1, 2, 4, 8, 16, 32)
_COMMON_TOKENS, _MIN_OCCURRENCES = 500, 8
_SIMULATED_CHOICES = 20_000  # Of one token in one layer.
_STRETCH = 64
_PROBES, _PROBE_VALUES = 128, 1 << 24


def _count(groups: np.ndarray, size: int, experts: np.ndarray, num_experts: int) -> np.ndarray:
    """[size, L, E] assignments among experts [N, L, K], by each token's group."""
    layers = experts.shape[1]
    keys = (
        groups[:, None, None].astype(int) * layers + np.arange(layers)[:, None]
    ) * num_experts + experts
    return np.bincount(keys[experts >= 0], minlength=size * layers * num_experts).reshape(
        size, layers, -1
    )


def count_load(experts: np.ndarray, num_experts: int) -> np.ndarray:
    """[L, E] assignments among experts [N, L, K]."""
    return _count(np.zeros(len(experts), int), 1, experts, num_experts)[0]


def domain_load(trace: Trace) -> np.ndarray:
    """[domains, L, E] how many tokens each expert got."""
    counts = (
        _count(part.domain, len(trace.domains), part.experts, trace.num_experts) for part in trace
    )
    return np.asarray(sum(counts))


class Vocabulary(NamedTuple):
    tokens: np.ndarray  # [V] the most common tokens that are not rare
    load: np.ndarray  # [V, L, E]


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
    return Vocabulary(tokens, load)


def specialisation(load: np.ndarray, top_k: int) -> np.ndarray:
    """[L] for load [groups, L, E]: how often an expert chosen for one token is also chosen for
    another token of its group. 1 if the group decides the routing; about K / E if it says nothing.

    Pairs of distinct tokens are counted, so small groups do not inflate it. Groups weigh by size.
    """
    sizes = load.sum(-1) / top_k
    with np.errstate(invalid="ignore"):  # With no group of two tokens there is no answer.
        shared = (load * (load - 1.0)).sum(-1) / (top_k * np.maximum(sizes - 1, 1))
        return shared.sum(0) / np.where(sizes > 1, sizes, 0).sum(0)


def chance_overlap(load: np.ndarray, top_k: int) -> np.ndarray:
    """[L] how often an expert chosen for one token is chosen for any other, under load [L, E]."""
    return specialisation(load[None], top_k)


def coactivation(trace: Trace) -> np.ndarray:
    """[L, E, E] the share of expert i's tokens that expert j also got. The diagonal is NaN."""
    size = trace.num_experts
    pairs = np.zeros((len(trace.layers), size, size), np.float32)
    for part in trace:
        for layer, experts in enumerate(part.experts.swapaxes(0, 1)):
            keys = experts[:, :, None] * size + experts[:, None]
            pairs[layer] += np.bincount(keys.ravel(), minlength=size * size).reshape(size, size)
    pairs /= np.maximum(pairs.diagonal(axis1=1, axis2=2), 1)[..., None]
    pairs[:, np.arange(size), np.arange(size)] = np.nan
    return pairs


def shared_experts(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[...] the share of the experts in a [..., K] that are also in b."""
    return (a[..., :, None] == b[..., None, :]).any(-1).mean(-1)


def locality(trace: Trace) -> np.ndarray:
    """[distances, L] the share of a token's experts that the token DISTANCES earlier had too."""
    sums, counts = np.zeros((len(DISTANCES), len(trace.layers))), np.zeros((len(DISTANCES), 1))
    for part in trace:
        for index, gap in enumerate(DISTANCES):
            later = gap + np.flatnonzero(part.window[gap:] == part.window[:-gap])
            sums[index] += shared_experts(part.experts[later], part.experts[later - gap]).sum(0)
            counts[index] += len(later)
    return sums / np.where(counts, counts, np.nan)


def _stretches(trace: Trace) -> np.ndarray:
    """[N, L, K] the experts of short stretches of tokens, spread evenly over the trace."""
    stride = max(1, round(trace.tokens * len(trace.layers) / _SIMULATED_CHOICES))
    kept, first = [], 0
    for part in trace:
        kept.append(part.experts[(first + np.arange(len(part.token))) // _STRETCH % stride == 0])
        first += len(part.token)
    return np.concatenate(kept)


def hit_rates(trace: Trace, load: np.ndarray, slots: Iterable[int]) -> list[tuple[float, float]]:
    """For each number of slots, the share of experts that would be in memory when decoding needs
    them: in the cache, and if the most used were kept for good."""
    keys = _stretches(trace) + trace.num_experts * np.arange(len(trace.layers))[:, None]

    def simulate(count: int) -> tuple[float, float]:
        cache, misses = Residency(assign_tiers(load, count)), 0
        fixed = float(np.mean(cache.slot[keys] >= 0))
        for token in keys:
            cache.next_step()
            for layer in token:
                cache.note_use(layer)
                misses += len(cache.admit(layer))
        return 1 - misses / keys.size, fixed

    return [simulate(count) for count in slots]


def output_similarity(loaded: Loaded, number: int, inputs: np.ndarray) -> np.ndarray:
    """[E, E] the mean cosine between two experts' outputs for the same inputs [N, D], in the MoE
    layer of that `number`."""
    count, probes = loaded.model.moe.num_experts, inputs[:_PROBES].astype(np.float32)
    step, total = max(1, _PROBE_VALUES // (count * inputs.shape[1])), np.zeros((count, count))
    for x in np.array_split(probes, -(-len(probes) // step)):
        total += len(x) * mean_cosines(expert_outputs(loaded, number, range(count), x))
    return total / len(probes)


def layer_health(load: np.ndarray, top_k: int) -> dict[str, np.ndarray]:
    """The measures that training logs, each [L]."""
    measures = {
        "entropy": routing.entropy,
        "imbalance": routing.imbalance,
        "dead_experts": routing.dead_experts,
    }
    values = {name: measure(load) for name, measure in measures.items()}
    return {
        name: np.asarray(value)
        for name, value in (values | {"collapsed": routing.collapsed(load, top_k)}).items()
    }
