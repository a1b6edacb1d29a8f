"""A profile's figures. Each function takes a `Profile` and returns a Matplotlib figure."""

import math

import numpy as np

from moe_jax import routing
from moe_jax.analysis import measures
from moe_jax.analysis.page import Axes, Axis, Figure, colour, panels, styled
from moe_jax.analysis.profiles import Profile
from moe_jax.errors import import_extra
from moe_jax.units import size_text

ticker = import_extra("matplotlib.ticker", "analysis")

_MAX_DOMAINS = 24
_LINKS_PER_EXPERT = 1


def _whole_ticks(*axes: Axis) -> None:
    for axis in axes:
        axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))


def _over_even(
    figure: Figure, panel: Axes, load: np.ndarray, even: np.ndarray | float, label: str | None
) -> None:
    """Draws load [rows, E] as a multiple of `even`, on a scale that is white at 1."""
    ratio = np.log2(np.maximum(np.asarray(routing.load_share(load)) / np.maximum(even, 1e-9), 1e-3))
    image = panel.imshow(ratio, cmap="RdBu_r", vmin=-2, vmax=2, aspect="auto", interpolation="none")
    panel.set_xlabel("Expert")
    _whole_ticks(panel.xaxis)
    if label:
        bar = figure.colorbar(image, label=label, ticks=range(-2, 3))
        bar.set_ticklabels(["¼", "½", "1", "2", "4"])


def _layer_panels(
    profile: Profile, height: float = 3.3, sharey: bool = False
) -> tuple[Figure, list[tuple[Axes, int]]]:
    figure, axes = panels(len(profile.shown_layers), height, sharey=sharey)
    for panel, layer in zip(axes, profile.shown_layers, strict=True):
        panel.set_title(f"Layer {profile.trace.layers[layer]}")
    return figure, list(zip(axes, profile.shown_layers, strict=True))


@styled
def plot_load(profile: Profile) -> Figure:
    trace = profile.trace
    count = len(profile.trace.layers)
    figure, (heat, bars) = panels(2, min(5, 2 + count / 8), sharey=True, width_ratios=[3, 1])
    _over_even(figure, heat, profile.load, 1 / trace.num_experts, "Load over an even share")
    step = math.ceil(count / 12)
    heat.set(ylabel="Layer", yticks=range(0, count, step), yticklabels=trace.layers[::step])
    bars.barh(range(count), routing.entropy(profile.load), color=colour(0))
    threshold = routing.collapse_threshold(trace.num_experts, profile.experts_per_token)
    bars.axvline(float(threshold), color=colour(3))
    bars.set(xlabel="Entropy (bits); red: collapse", xlim=(0, math.log2(max(2, trace.num_experts))))
    return figure


@styled
def plot_domains(profile: Profile) -> Figure:
    largest = np.argsort(-profile.domain_load.sum((1, 2)), kind="stable")[:_MAX_DOMAINS]
    figure, shown = _layer_panels(profile, 1.6 + 0.22 * len(largest), sharey=True)
    for panel, layer in shown:
        load = profile.domain_load[largest, layer]
        # Against the domains' mean, so that a large domain does not set the standard.
        mean = np.asarray(routing.load_share(load)).mean(0)
        _over_even(
            figure, panel, load, mean, "Over the domains' mean" if panel is shown[-1][0] else None
        )
    shown[0][0].set_yticks(range(len(largest)), [profile.trace.domains[d][:30] for d in largest])
    return figure


@styled
def plot_overlap(profile: Profile) -> Figure:
    trace = profile.trace
    figure, (by_layer, by_gap) = panels(2, sharey=True, width_ratios=[3, 2])
    overlaps = profile.overlaps
    chance = overlaps.any_two
    lines = {"The same token": overlaps.same_token, "Neighbours": overlaps.neighbours}
    if overlaps.same_domain is not None:
        lines["The same domain"] = overlaps.same_domain
    for name, values in lines.items():
        by_layer.plot(trace.layers, values, ".-", label=name)
    by_layer.plot(trace.layers, chance, ".--", color="grey", label="Any two tokens")
    by_layer.set(xlabel="Layer", ylabel="Share of experts in common", ylim=(0, 1))
    _whole_ticks(by_layer.xaxis)
    figure.legend(loc="outside upper center", ncols=4)
    by_gap.plot(measures.DISTANCES, profile.locality.mean(1), ".-", color=colour(1))
    by_gap.axhline(chance.mean(), color="grey", linestyle="--")
    by_gap.set(xscale="log", xlabel="Distance between tokens (mean over layers)")
    by_gap.set_xticks(measures.DISTANCES, map(str, measures.DISTANCES))
    by_gap.minorticks_off()
    return figure


@styled
def plot_coactivation(profile: Profile) -> Figure:
    figure, shown = _layer_panels(profile)
    for panel, layer in shown:
        image = panel.imshow(
            profile.coactivation[layer], cmap="magma_r", vmin=0, vmax=1, interpolation="none"
        )
        panel.set(xlabel="Expert j", ylabel="Expert i", facecolor="lightgrey")
        _whole_ticks(panel.xaxis, panel.yaxis)
    figure.colorbar(image, label="Share of i's tokens that j also gets")
    return figure


@styled
def plot_similarity(profile: Profile) -> Figure:
    figure, shown = _layer_panels(profile, 3.6)
    count = profile.trace.num_experts
    points = np.exp(2j * np.pi * np.arange(count) / count)
    for panel, layer in shown:
        pairs = np.triu(profile.similarity[layer], 1)
        for flat in np.argsort(pairs, axis=None)[-_LINKS_PER_EXPERT * count :]:
            ends = points[list(divmod(flat, count))]
            cosine = float(pairs.flat[flat])
            if cosine > 0:
                panel.plot(
                    ends.real,
                    ends.imag,
                    color="black",
                    alpha=min(1, 0.1 + cosine),
                    linewidth=4 * cosine,
                )
        sizes = np.asarray(routing.load_share(profile.load[layer])) * 2000
        panel.scatter(points.real, points.imag, sizes, [colour(e) for e in range(count)], zorder=3)
        for expert in range(0, count, math.ceil(count / 32)):
            panel.text(
                1.17 * points[expert].real,
                1.17 * points[expert].imag,
                str(expert),
                ha="center",
                va="center",
                size=7,
            )
        panel.set(
            aspect=1,
            xlim=(-1.3, 1.3),
            ylim=(-1.3, 1.3),
            title=f"{panel.get_title()}: cosines up to {pairs.max():.2f}",
        )
        panel.axis("off")
    return figure


@styled
def plot_inputs(profile: Profile) -> Figure:
    manifold = import_extra("sklearn.manifold", "analysis")
    figure, shown = _layer_panels(profile)
    inputs, experts = profile.sample
    for panel, layer in shown:
        tsne = manifold.TSNE(
            perplexity=min(30, len(inputs) / 3),
            max_iter=500,
            init="random",
            random_state=0,
            metric="cosine",
        )
        x, y = tsne.fit_transform(inputs[:, layer]).T
        panel.scatter(
            x, y, 9, [colour(e) for e in experts[:, layer]], linewidths=0, rasterized=True
        )
        panel.axis("off")
    return figure


@styled
def plot_k(profile: Profile) -> Figure:
    figure, (panel,) = panels(1)
    results = list(profile.by_k.values())
    for name in list(results[0].domains)[:8] if len(results[0].domains) > 1 else ():
        values = [result.domains[name].perplexity for result in results]
        panel.plot(list(profile.by_k), values, ".-", linewidth=1, label=f" {name[:30]}")
    overall = [result.overall.perplexity for result in results]
    panel.plot(list(profile.by_k), overall, "o-", color="black", label=" Overall")
    panel.set(xlabel="Experts for each token, k", ylabel="Perplexity", xticks=list(profile.by_k))
    if max(overall) > 10 * min(overall):
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.yaxis.set_minor_formatter("")
    panel.legend()
    return figure


@styled
def plot_hit_rates(profile: Profile) -> Figure:
    figure, (panel,) = panels(1)
    slots = np.array(list(profile.hit_rates))
    cached, fixed = np.transpose(list(profile.hit_rates.values()))
    panel.plot(slots, cached, "o-", label="Cache, evicting by decayed frequency")
    panel.plot(slots, fixed, ".-", label="The most used experts, fixed")
    panel.plot(slots, slots / profile.load.size, "--", color="grey", label="Random experts")
    panel.set_xticks(slots, [size_text(count * profile.expert_bytes) for count in slots])
    panel.set(xlabel="Memory for experts", ylabel="Hit rate", ylim=(0, 1.02))
    panel.legend()
    return figure


@styled
def plot_settling(profile: Profile) -> Figure:
    assert profile.settling
    (steps, *series) = profile.settling
    figure, axes = panels(2)
    for panel, values, name in zip(
        axes, series, ("Share of the final experts", "Load entropy (bits)"), strict=True
    ):
        for layer in profile.shown_layers:
            panel.plot(steps, values[:, layer], ".-", label=f"Layer {profile.trace.layers[layer]}")
        panel.set(xlabel="Step", ylabel=name)
        _whole_ticks(panel.xaxis)
    axes[0].legend()
    return figure
