"""A sweep's figures, its findings in words, `results.csv` and `report.html`."""

import math
from pathlib import Path
from typing import Any

from moe_jax.analysis.page import colour, panels, styled, write_page
from moe_jax.analysis.sweeps import Sweep, compare
from moe_jax.files import replacing

TITLES = {
    "validation_loss": "Held-out loss (nats)",
    "loss": "Training loss (nats)",
    "early_loss": "Early loss (nats)",
    "largest_rise": "Largest rise in loss",
    "entropy": "Load entropy (bits)",
    "imbalance": "Load imbalance",
    "dead_experts": "Unused experts in a batch",
}
_MAX_CURVES, _MAX_DOTS = 16, 200


def _best_settings(sweep: Sweep, limit: int) -> list[str]:
    """In the grid's order."""
    means = compare(sweep, "loss")["mean"]
    return list(means.index[means.rank(method="first", na_option="bottom") <= limit])


@styled
def plot_results(
    sweep: Sweep, measures: tuple[str, ...] = ("validation_loss", "entropy", "imbalance")
) -> Any:
    """A dot for each seed and a bar at their mean."""
    settings, results = _best_settings(sweep, _MAX_DOTS), sweep.results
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
def plot_curves(sweep: Sweep, measures: tuple[str, ...] = ("loss", "entropy")) -> Any:
    """Each setting's mean over its finished seeds, in a band from the least to the greatest."""
    figure, axes = panels(len(measures), 3.8)
    finished, lines = sweep.curves[sweep.curves.status == "finished"], {}
    for panel, measure in zip(axes, measures, strict=True):
        for index, setting in enumerate(_best_settings(sweep, _MAX_CURVES)):
            values = finished[finished.setting == setting].groupby("step")[measure]
            band = values.agg(["min", "mean", "max"]).dropna()
            (lines[setting],) = panel.plot(band["mean"], color=colour(index), linewidth=1.2)
            panel.fill_between(
                band.index, band["min"], band["max"], color=colour(index), alpha=0.15, linewidth=0
            )
        panel.set(title=TITLES.get(measure, measure), xlabel="Step")
        low, high = finished[measure].quantile([0, 0.93])
        if measure.endswith("loss") and low < high:  # The first steps would flatten all the rest.
            panel.set_ylim(low - 0.03 * (high - low), high)
    figure.legend(lines.values(), lines.keys(), loc="outside right upper")
    return figure


def findings(sweep: Sweep) -> list[str]:
    counts = sweep.results.status.value_counts()
    lines = [
        f"Of {counts.sum()} cells: "
        + ", ".join(f"{n} {status}" for status, n in counts.items())
        + "."
    ]
    measure = "validation_loss" if sweep.results.validation_loss.notna().any() else "loss"
    means = compare(sweep, measure)["mean"].dropna()
    if means.empty:
        return lines
    best, kind = means.idxmin(), "training" if measure == "loss" else "held-out"
    lines.append(f"The lowest {kind} loss is {means[best]:.4f}, for “{best}”.")
    others = compare(sweep, measure, best).loc[means.index].drop(best)
    groups = {
        "Worse, by more than the noise between seeds": others.difference > others.margin,
        "Within that noise": others.difference <= others.margin,
        "Too few seeds to tell": others.margin.isna(),
    }
    for verdict, members in groups.items():
        names = [
            f"“{name}” ({gap:+.4f})"
            for name, gap in others.difference[members].sort_values().items()
        ]
        if names:
            more = f" and {len(names) - 12} more" if len(names) > 12 else ""
            lines.append(f"{verdict}: {', '.join(names[:12])}{more}.")
    return lines


def _spread(centre: float, width: float, sign: str = "") -> str:
    if math.isnan(centre):
        return ""
    return f"{centre:{sign}.3f}" + ("" if math.isnan(width) else f" ± {width:.3f}")


def _as_text(value: Any) -> Any:
    """A spreadsheet would take some labels for formulas."""
    if not isinstance(value, str) or not value.lstrip().startswith(("=", "+", "-", "@")):
        return value
    return value if value.lstrip("+-").replace(".", "", 1).isdecimal() else f"'{value}"


def write_sweep_report(sweep: Sweep, root: Path) -> None:
    table = sweep.results.astype({"step": "Int64", "skipped_steps": "Int64"}).astype(object)
    with replacing(root / "results.csv") as file:
        file.write(table.map(_as_text).rename(columns=_as_text).to_csv(index=False).encode())

    tables = {measure: compare(sweep, measure) for measure in TITLES}
    first = tables["validation_loss"]
    rows = [
        [
            *(setting, int(tables["loss"].seeds[setting]), int(first.diverged[setting])),
            _spread(first.difference[setting], first.margin[setting], "+"),
            *(_spread(table["mean"][setting], table["std"][setting]) for table in tables.values()),
        ]
        for setting in first.index
    ]
    has_results = (sweep.results.status == "finished").any()
    write_page(
        root / "report.html",
        "sweep.html",
        title=f"Sweep {root.resolve().name}",
        findings=findings(sweep),
        header=[
            "Setting",
            "Seeds",
            "Diverged",
            "Held-out loss against the first",
            *TITLES.values(),
        ],
        rows=rows,
        figures=[plot_results(sweep), plot_curves(sweep)] if has_results else [],
    )
