"""A profile's `report.html`."""

from pathlib import Path

import numpy as np

from moe_jax.analysis import figures, measures
from moe_jax.analysis.page import write_page
from moe_jax.analysis.profiles import Profile, findings
from moe_jax.inference.text import TextStream

_QUOTED_TOKENS = 160
_QUOTED_DOMAINS = 6
_LISTED_EXPERTS = 32
_LISTED_TOKENS = 6


def coloured_text(profile: Profile, layer: int) -> dict[str, list[tuple[str, list[int]]]]:
    """Each domain's first tokens, as pieces of text with their experts in one layer, best first."""
    samples: dict[str, list[tuple[str, list[int]]]] = {}
    for part in profile.trace:
        for domain, first in zip(*np.unique(part.domain, return_index=True), strict=True):
            name = profile.trace.domains[domain]
            if name not in samples and len(samples) < _QUOTED_DOMAINS:
                stream = TextStream(profile.tokenizer, [])
                rows = first + np.flatnonzero(part.domain[first:] == domain)[:_QUOTED_TOKENS]
                if not profile.is_whole:  # The next window is from elsewhere in the text.
                    rows = rows[part.window[rows] == part.window[first]]
                # A character of several tokens shows the experts of its last.
                texts = (stream.add([token]) for token in part.token[rows].tolist())
                experts = (row[row >= 0].tolist() for row in part.experts[rows, layer])
                samples[name] = [pair for pair in zip(texts, experts, strict=True) if pair[0]]
    return samples


def favourite_tokens(profile: Profile, layer: int) -> dict[int, list[tuple[str, float]]]:
    """For the busiest experts: the common tokens that go to it most surely, and how surely."""
    tokens = profile.vocabulary.tokens
    load = profile.vocabulary.load[:, layer]
    shares = load / profile.vocabulary.counts[:, None]

    def shown(token: int) -> str:
        text = profile.tokenizer.decode([token])
        return repr(text)[1:-1] if text and "\ufffd" not in text else f"#{token}"

    return {
        int(expert): [
            (shown(int(tokens[row])), float(shares[row, expert]))
            for row in np.lexsort((-load[:, expert], -shares[:, expert]))[:_LISTED_TOKENS]
            if load[row, expert]
        ]
        for expert in np.sort(np.argsort(-profile.load[layer])[:_LISTED_EXPERTS])
    }


def write_profile_report(profile: Profile, path: Path) -> None:
    trace = profile.trace
    middle = len(profile.trace.layers) // 2
    health = measures.layer_health(profile.load, trace.tokens)
    write_page(
        path,
        "profile.html",
        title=f"Routing in {profile.name}",
        findings=findings(profile),
        profile=profile,
        figures=figures,
        health=list(zip(trace.layers, *health.values(), strict=True)),
        middle=trace.layers[middle],
        favourites=favourite_tokens(profile, middle),
        texts={
            trace.layers[layer]: coloured_text(profile, layer) for layer in profile.shown_layers
        },
    )
