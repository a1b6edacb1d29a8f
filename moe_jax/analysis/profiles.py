"""All that is measured of one model on one text, and what it says in words."""

import math
from typing import NamedTuple

import numpy as np

from moe_jax.analysis import measures
from moe_jax.analysis.page import listed
from moe_jax.analysis.recording import Sample
from moe_jax.analysis.trace import Trace
from moe_jax.data import Tokenizer
from moe_jax.inference.evaluation import Evaluation
from moe_jax.units import size_text

_ALIKE = 0.9


class Settling(NamedTuple):
    """A run's routing of the same text at each of its S checkpoints."""

    steps: list[int]
    agreement: np.ndarray  # [S, L] the share of a token's experts that it has at the last one
    entropy: np.ndarray  # [S, L]


class Profile(NamedTuple):
    """L MoE layers of E experts. `moe_jax.analysis.measures` defines each measure."""

    name: str
    tokenizer: Tokenizer
    trace: Trace
    evaluation: Evaluation
    is_whole: bool  # Whether the text ended before the limit on tokens.
    sample: Sample
    domain_load: np.ndarray  # [domains, L, E]
    vocabulary: measures.Vocabulary
    coactivation: np.ndarray  # [L, E, E]
    locality: np.ndarray  # [distances, L]
    similarity: np.ndarray  # [L, E, E]
    by_k: dict[int, Evaluation]  # On a smaller sample.
    expert_bytes: int
    hit_rates: dict[int, tuple[float, float]]  # By the number of slots: cached, and fixed.
    settling: Settling | None

    @property
    def load(self) -> np.ndarray:
        return self.domain_load.sum(0)

    @property
    def shown_layers(self) -> list[int]:
        """The first, the middle and the last, as indices."""
        count = len(self.trace.layers)
        return sorted({0, count // 2, count - 1})


def _load_findings(profile: Profile) -> list[str]:
    trace = profile.trace
    health, layers = measures.layer_health(profile.load, trace.top_k), np.array(trace.layers)
    collapsed, dead = layers[health["collapsed"]].tolist(), health["dead_experts"]
    verdict = f"Collapsed layers: {listed(collapsed)}." if collapsed else "No layer has collapsed."
    low, high, even = health["entropy"].min(), health["entropy"].max(), math.log2(trace.num_experts)
    affected = layers[dead > 0].tolist()
    where = f"{'layers' if affected[1:] else 'layer'} {listed(affected)}"
    lines = [
        f"{verdict} Load entropy runs from {low:.2f} to {high:.2f} bits; even load has {even:.2f}.",
        f"Dead experts: {dead.sum()} of {profile.load.size} got no token, in {where}."
        if dead.any()
        else "No expert is dead: each got at least one token.",
    ]
    if trace.tokens * trace.top_k < 20 * trace.num_experts:
        lines[0] = (
            f"With only {trace.tokens:,} tokens, even a healthy layer can look uneven. {lines[0]}"
        )
    return lines


def _k_finding(profile: Profile) -> str:
    own = profile.trace.top_k
    base = profile.by_k[own].overall.perplexity
    ratios = {k: result.overall.perplexity / base for k, result in profile.by_k.items() if k < own}
    if not ratios:
        return "The model takes one expert a token, so k cannot be lowered."
    costs = (
        f"{f'{r - 1:+.1%}' if r < 2 else f'{r:,.1f}×'} at k = {k}"
        for k, r in reversed(ratios.items())
    )
    return (
        f"Lowering k from {own} changes a sample's perplexity ({base:,.2f}) by {', '.join(costs)}."
    )


def _overlap_finding(profile: Profile) -> str:
    top_k = profile.trace.top_k
    overlaps = {
        "if they are of one domain": measures.specialisation(profile.domain_load, top_k)
        if profile.trace.domains[1:]
        else np.nan,
        "if they are neighbours": profile.locality[0],
        "if they are the same common token": measures.specialisation(
            profile.vocabulary.load, top_k
        ),
    }
    known = (
        f"{np.mean(share):.0%} {case}"
        for case, share in overlaps.items()
        if np.isfinite(share).all()
    )
    chance = measures.chance_overlap(profile.load, top_k).mean()
    return f"Two tokens share {', '.join([f'{chance:.0%} of their experts by chance', *known])}."


def findings(profile: Profile) -> list[str]:
    trace, pairs = profile.trace, np.triu(profile.similarity, 1)
    lines = [*_load_findings(profile), _k_finding(profile), _overlap_finding(profile)]
    layer, first, second = np.unravel_index(pairs.argmax(), pairs.shape)
    if pairs.max() > 0:
        lines.append(
            f"The most alike experts are {first} and {second} of layer {trace.layers[layer]}, at a "
            f"cosine of {pairs.max():.2f}. Pairs over {_ALIKE}: {(pairs > _ALIKE).sum() or 'none'}."
        )
    slots = min(profile.hit_rates, key=lambda count: abs(count - profile.load.size / 2))
    size, share = size_text(slots * profile.expert_bytes), slots / profile.load.size
    lines.append(
        f"A cache of {size}, {share:.0%} of the experts, would hold "
        f"{profile.hit_rates[slots][0]:.0%} of those that decoding needs."
    )
    if profile.settling:
        steps, agreement, _ = profile.settling
        lines.append(
            f"At step {steps[0]:,}, tokens already had {agreement[0].mean():.0%} of the experts "
            f"that they have at step {steps[-1]:,}."
        )
    return lines
