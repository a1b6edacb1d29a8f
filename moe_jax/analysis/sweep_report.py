"""A sweep's figures, its findings in words, `results.csv` and `report.html`."""

import math
from pathlib import Path

from moe_jax.analysis.page import Figure, colour, listed, panels, styled, write_page
from moe_jax.analysis.sweeps import Sweep, compare, least_clear_difference, own_measures, pd
from moe_jax.files import replacing

TITLES = {
    "validation_loss": "Held-out loss (nats)",
    "loss": "Training loss (nats)",
    "early_loss": "Early loss (nats)",
    "largest_rise": "Largest rise in loss",
    "entropy": "Load entropy (bits)",
    "imbalance": "Load imbalance",
    "dead_experts": "Unused experts in a batch",
    "experts_per_token": "Experts for a token",
    "non_causal_loss": "Non-causal training loss (nats)",
}
_MAX_CURVES = 16
_MAX_DOTS = 200


def _main_loss(sweep: Sweep) -> str:
    return "validation_loss" if sweep.results.validation_loss.notna().any() else "loss"


def _best_settings(sweep: Sweep, limit: int) -> list[str]:
    """In the grid's order."""
    means = compare(sweep, _main_loss(sweep))["mean"]
    return list(means.index[means.rank(method="first", na_option="bottom") <= limit])


@styled
def plot_results(sweep: Sweep, measures: tuple[str, ...] = ()) -> Figure:
    """A dot for each seed and a bar at their mean. By default, of the loss and the load."""
    measures = measures or (_main_loss(sweep), "entropy", "imbalance")
    settings = _best_settings(sweep, _MAX_DOTS)
    results = sweep.results
    figure, axes = panels(len(measures), 0.8 + 0.3 * len(settings), sharey=True)
    for panel, measure in zip(axes, measures, strict=True):
        for row, setting in enumerate(settings):
            values = results[results.setting == setting][measure].dropna()
            panel.plot(values, [row] * len(values), "o", color=colour(row), alpha=0.6, markersize=5)
            panel.plot(values.mean(), row, "|", color="black", markersize=13)
        panel.set_title(TITLES.get(measure, measure))
        panel.grid(axis="y", alpha=0.25)
    diverged = compare(sweep).diverged
    names = [f"{s} ({diverged[s]} diverged)" if diverged[s] else s for s in settings]
    axes[0].set_yticks(range(len(settings)), names)
    axes[0].set_ylim(len(settings) - 0.5, -0.5)
    return figure


@styled
def plot_curves(sweep: Sweep, measures: tuple[str, ...] = ("loss", "entropy")) -> Figure:
    """Each setting's mean over its finished seeds, in a band from the least to the greatest."""
    figure, axes = panels(len(measures), 3.8)
    finished = sweep.curves[sweep.curves.status == "finished"]
    lines = {}
    for panel, measure in zip(axes, measures, strict=True):
        for index, setting in enumerate(_best_settings(sweep, _MAX_CURVES)):
            values = finished[finished.setting == setting].groupby("step")[measure]
            band = values.agg(["min", "mean", "max"]).dropna()
            if band.empty:
                continue
            (lines[setting],) = panel.plot(band["mean"], color=colour(index), linewidth=1.2)
            panel.fill_between(
                band.index, band["min"], band["max"], color=colour(index), alpha=0.15, linewidth=0
            )
        panel.set(title=TITLES.get(measure, measure), xlabel="Step")
        if finished[measure].isna().all():
            continue
        low, high = finished[measure].quantile([0, 0.93])
        ends = finished.groupby(["setting", "seed"])[measure].last()
        high = max(high, ends.max() + 0.2 * (ends.max() - low))
        if measure.endswith("loss") and low < high:  # The first steps would flatten all the rest.
            panel.set_ylim(low - 0.03 * (high - low), high)
    figure.legend(list(lines.values()), list(lines), loc="outside right upper")
    return figure


def _ranking(values: pd.DataFrame, kind: str) -> list[str]:
    """In words, from a full table [settings, seeds] of losses on one text."""
    means = values.mean(axis=1).sort_values()
    best = f"{means.iloc[0]:.4f}, for “{means.index[0]}”"
    lines = [f"The lowest {kind} loss is {best} (number of seeds: {values.shape[1]})."]
    gaps = means.iloc[1:] - means.iloc[0]
    margin = least_clear_difference(values)
    groups = {"Too few seeds to tell apart": gaps}
    if not math.isnan(margin):
        groups = {
            f"Worse, by more than the variation between seeds ({margin:.4f})": gaps[gaps > margin],
            f"Within the variation between seeds ({margin:.4f})": gaps[gaps <= margin],
        }
    for verdict, members in groups.items():
        if len(members):
            names = listed([f"“{name}” ({gap:+.4f})" for name, gap in members.items()])
            lines.append(f"{verdict}: {names}.")
    return lines


def findings(sweep: Sweep) -> list[str]:
    counts = sweep.results.status.value_counts()
    lines = [
        f"Of {counts.sum()} cells: "
        + ", ".join(f"{n} {status}" for status, n in counts.items())
        + "."
    ]
    results = sweep.results
    diverged = results[results.status == "diverged"].setting.value_counts(sort=False)
    if len(diverged):
        lines.append(
            f"Diverged: {listed([f'“{name}” ({count})' for name, count in diverged.items()])}."
        )
    if "non_causal_loss" in results:
        names = results[results.non_causal_loss.notna()].setting.unique()
        lines.append(
            f"Routers saw later tokens in training for {listed([f'“{name}”' for name in names])}, "
            "so only their held-out loss is compared."
        )
    measure = _main_loss(sweep)
    # Only settings that never diverged are ranked, and on the seeds that all of them have finished.
    texts = results[~results.setting.isin(diverged.index)].groupby("held_out_text", sort=False)
    if texts.ngroups > 1:
        lines.append(
            f"The cells were scored on {texts.ngroups} different texts or tokenisations, and only "
            "those that share one are ranked against each other."
        )
    for _, cells in texts:
        values = cells.pivot(index="setting", columns="seed", values=measure)
        values = values.dropna(how="all").dropna(axis=1)
        if not values.empty:
            lines += _ranking(values, "held-out" if measure == "validation_loss" else "training")
    return lines


def _spread(centre: float, width: float, sign: str = "") -> str:
    if math.isnan(centre):
        return ""
    return f"{centre:{sign}.3f}" + ("" if math.isnan(width) else f" ± {width:.3f}")


def _as_text(value: object) -> object:
    """A spreadsheet would take some labels for formulas."""
    if not isinstance(value, str) or not value.lstrip().startswith(("=", "+", "-", "@")):
        return value
    return value if value.lstrip("+-").replace(".", "", 1).isdecimal() else f"'{value}"


def write_sweep_report(sweep: Sweep, root: Path) -> None:
    table = sweep.results.astype({"step": "Int64", "skipped_steps": "Int64"}).astype(object)
    with replacing(root / "results.csv") as file:
        file.write(table.map(_as_text).rename(columns=_as_text).to_csv(index=False).encode())

    results = sweep.results
    measures = dict.fromkeys([*(name for name in TITLES if name in results), *own_measures(sweep)])
    shown = [name for name in measures if name == "loss" or results[name].notna().any()]
    finished = (results.status == "finished").groupby(results.setting).sum()
    tables = {measure: compare(sweep, measure) for measure in shown}
    first = tables[_main_loss(sweep)]
    rows = [
        [
            *(setting, int(finished[setting]), int(first.diverged[setting])),
            _spread(first.difference[setting], first.margin[setting], "+"),
            *(_spread(table["mean"][setting], table["std"][setting]) for table in tables.values()),
        ]
        for setting in first.index
    ]
    figures = []
    if finished.any():
        own = tuple(own_measures(sweep))
        figures = [plot_results(sweep), plot_curves(sweep)]
        figures += [plot_curves(sweep, own[first : first + 3]) for first in range(0, len(own), 3)]
    write_page(
        root / "report.html",
        "sweep.html",
        title=f"Sweep {root.resolve().name}",
        findings=findings(sweep),
        header=[
            "Setting",
            "Seeds",
            "Diverged",
            "Loss against the first",
            *(TITLES.get(name, name) for name in shown),
        ],
        rows=rows,
        figures=figures,
    )
