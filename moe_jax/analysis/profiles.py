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


class Overlaps(NamedTuple):
    """Each [L]: the share of their experts that two tokens have in common."""

    any_two: np.ndarray
    same_domain: np.ndarray | None
    neighbours: np.ndarray
    same_token: np.ndarray


class Profile(NamedTuple):
    """L MoE layers of E experts. `moe_jax.analysis.measures` defines each measure."""

    name: str
    tokenizer: Tokenizer
    trace: Trace
    evaluation: Evaluation
    is_whole: bool  # Whether the text ended before the limit on tokens.
    sample: Sample
    router_values: dict[str, float]  # The routers' own losses and metrics.
    domain_sizes: np.ndarray  # [domains] in tokens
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
    def experts_per_token(self) -> float:
        """The model's k, or less if its router leaves slots unused."""
        return float(self.load.sum(1).mean() / self.trace.tokens)

    @property
    def overlaps(self) -> Overlaps:
        has_domains = len(self.trace.domains) > 1
        return Overlaps(
            measures.chance_overlap(self.load, self.trace.tokens),
            measures.specialisation(self.domain_load, self.domain_sizes) if has_domains else None,
            self.locality[0],
            measures.specialisation(self.vocabulary.load, self.vocabulary.counts),
        )

    @property
    def shown_layers(self) -> list[int]:
        """The first, the middle and the last, as indices."""
        count = len(self.trace.layers)
        return sorted({0, count // 2, count - 1})


def _load_findings(profile: Profile) -> list[str]:
    trace = profile.trace
    health = measures.layer_health(profile.load, trace.tokens)
    layers = np.array(trace.layers)
    collapsed = layers[health["collapsed"]].tolist()
    dead = health["dead_experts"]
    verdict = f"Collapsed layers: {listed(collapsed)}." if collapsed else "No layer has collapsed."
    low = health["entropy"].min()
    high = health["entropy"].max()
    even = math.log2(trace.num_experts)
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
    overlaps = profile.overlaps
    cases = {
        "of their experts by chance": overlaps.any_two,
        "if they are of one domain": overlaps.same_domain,
        "if they are neighbours": overlaps.neighbours,
        "if they are the same common token": overlaps.same_token,
    }
    known = (
        f"{np.mean(share):.0%} {case}"
        for case, share in cases.items()
        if share is not None and np.isfinite(share).all()
    )
    return f"Two tokens share {', '.join(known)}."


def _router_findings(profile: Profile) -> list[str]:
    lines = []
    mean = profile.experts_per_token
    if mean < profile.trace.top_k:
        lines.append(f"A token gets {mean:.2f} experts on average, of up to {profile.trace.top_k}.")
    if profile.router_values:
        values = (f"{name} {value:.4g}" for name, value in profile.router_values.items())
        lines.append(f"The router's own losses and metrics: {', '.join(values)}.")
    return lines


def findings(profile: Profile) -> list[str]:
    trace = profile.trace
    pairs = np.triu(profile.similarity, 1)
    lines = [
        *_load_findings(profile),
        *_router_findings(profile),
        _k_finding(profile),
        _overlap_finding(profile),
    ]
    layer, first, second = np.unravel_index(pairs.argmax(), pairs.shape)
    if pairs.max() > 0:
        lines.append(
            f"The most alike experts are {first} and {second} of layer {trace.layers[layer]}, at a "
            f"cosine of {pairs.max():.2f}. Pairs over {_ALIKE}: {(pairs > _ALIKE).sum() or 'none'}."
        )
    slots = min(profile.hit_rates, key=lambda count: abs(count - profile.load.size / 2))
    size = size_text(slots * profile.expert_bytes)
    share = slots / profile.load.size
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
