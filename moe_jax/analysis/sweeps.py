"""A sweep's folder, read as tables. Needs the `analysis` extra."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from moe_jax.checkpoints.run_folder import RunFolder, changed_settings
from moe_jax.config import Config
from moe_jax.errors import import_extra, require
from moe_jax.files import read_versioned, replacing
from moe_jax.schema import flatten

pd = import_extra("pandas", "analysis")

log = logging.getLogger(__name__)

SWEEP_VERSION = 1
CELLS, DIVERGED_FILE = "cells", "diverged.json"
_INDEX_FILE, _VERSION_KEY = "sweep.json", "moe_jax_sweep_version"
_ROUTING = ("entropy", "imbalance", "dead_experts")
MEASURES = ("validation_loss", "loss", "early_loss", "largest_rise", *_ROUTING)
_COLUMNS = (
    "cell",
    "setting",
    "seed",
    "status",
    "step",
    *MEASURES,
    "skipped_steps",
    "tokens_per_second",
    "folder",
)
_FIELDS = flatten(Config().to_dict())


class Sweep(NamedTuple):
    """Two pandas tables. A *setting* is a cell's place on every axis but the seed."""

    results: Any  # A row for each cell.
    curves: Any  # A row for each logged step of each cell. Routing is averaged over layers.


def setting_name(labels: dict[str, str]) -> str:
    """Such as "top_k=2, slow decay". A named setting speaks for itself."""
    parts = (
        f"{axis.split('.', 1)[-1]}={label}" if axis in _FIELDS else label
        for axis, label in labels.items()
    )
    return ", ".join(parts) or "all"


def final_loss(config: Config, record: Mapping[str, Any]) -> float | None:
    """Of a run's last line, held out if it can be. None if it is far worse than a uniform guess."""
    loss = record.get("validation_loss", record["loss"])
    return (
        loss
        if loss is not None and loss < 1.5 * math.log(max(config.model.vocab_size, 2))
        else None
    )


def check_folder(root: Path) -> None:
    """Refuses a folder in which a sweep would overwrite something else."""
    require(not root.is_file(), f"{root} is a file, not a folder")
    if (root / _INDEX_FILE).exists():
        _read_index(root)
        return
    for name in ("results.csv", "report.html", "config.json"):
        require(not (root / name).exists(), f"{root} is no sweep but has {name}; choose another")


def write_index(root: Path, cells: list[tuple[str, dict[str, str], int, dict[str, Any]]]) -> None:
    """Notes each cell's name, labels, seed and fields. A cell that has begun keeps its fields, or
    cells run at different times would be compared as if they had one base."""
    cells = json.loads(
        json.dumps(cells, default=lambda v: v.item() if hasattr(v, "item") else str(v))
    )
    earlier = (
        {name: fields for name, *_, fields in _read_index(root)}
        if (root / _INDEX_FILE).exists()
        else {}
    )
    defaults = json.loads(json.dumps(_FIELDS))
    for name, *_, fields in cells:
        if name in earlier and _records(RunFolder(root / CELLS / name)):
            old, new = defaults | earlier[name], defaults | fields
            changes = changed_settings(old, new, same_text=False)
            # A run that is made longer has another schedule than one that began so long.
            changes += [f"steps={old['steps']}, not {new['steps']}"] * (
                old["steps"] != new["steps"]
            )
            require(not changes, f"cell {name} has {'; '.join(changes)}. Choose another --workdir")
    if dropped := len(earlier.keys() - {name for name, *_ in cells}):
        log.info(
            "%d cells are no longer in the grid. They stay on disk, but leave the results", dropped
        )
    with replacing(root / _INDEX_FILE) as file:
        file.write(json.dumps({_VERSION_KEY: SWEEP_VERSION, "cells": cells}).encode())


def _read_index(root: Path) -> list:
    return read_versioned(root / _INDEX_FILE, _VERSION_KEY, SWEEP_VERSION, "sweep")["cells"]


def _records(run: RunFolder) -> list[dict[str, Any]]:
    lines = run.metrics_file.read_bytes().split(b"\n")[:-1] if run.metrics_file.exists() else []
    return list(map(json.loads, lines))


def _curve(records: list[dict[str, Any]]) -> Any:
    names = ("step", "loss", "validation_loss", "tokens_per_second", *_ROUTING)
    return pd.DataFrame(
        [[np.mean(np.array(r.get(name), float)) for name in names] for r in records],
        columns=names,
        dtype=float,
    )


def _outcome(run: RunFolder, records: list[dict[str, Any]], curve: Any) -> dict[str, Any]:
    if not records:
        return {"status": "pending"}
    config, last = run.read().config, records[-1]
    outcome = {"step": last["step"], "skipped_steps": last["skipped_steps"]}
    if (run.path / DIVERGED_FILE).exists():
        return outcome | {"status": "diverged"}
    if not last["step"] == run.checkpoints.latest() == config.steps:
        return outcome | {"status": "unfinished"}
    if final_loss(config, last) is None:
        return outcome | {"status": "diverged"}
    # One batch is noisy, so each of these is a mean over a stretch of the run.
    late = curve[curve.step > 0.9 * config.steps]
    early = curve[curve.step.between(0.15 * config.steps, 0.35 * config.steps)]
    return (
        outcome
        | late[["loss", *_ROUTING]].mean().to_dict()
        | {
            "status": "finished",
            "validation_loss": last.get("validation_loss"),
            "early_loss": early.loss.mean(),
            "largest_rise": (curve.loss - curve.loss.cummin()).max(),
            "tokens_per_second": curve.tokens_per_second.median(),
        }
    )


def read_sweep(workdir: str | Path) -> Sweep:
    """What a sweep's cells have logged so far."""
    root, rows, curves = Path(workdir).expanduser(), [], []
    for number, (name, labels, seed, _) in enumerate(_read_index(root)):
        run = RunFolder(root / CELLS / name)
        records = _records(run)
        curve, place = _curve(records), {"setting": setting_name(labels), "seed": seed}
        row = {
            "cell": number,
            **place,
            **_outcome(run, records, curve),
            "folder": f"{CELLS}/{name}",
        }
        rows.append(
            row
            | {
                f"axis {axis}" if axis in _COLUMNS else axis: label
                for axis, label in labels.items()
            }
        )
        curves.append(curve.assign(**place, status=row["status"]))
    results = pd.DataFrame(rows).astype(
        {"validation_loss": float} if any("validation_loss" in row for row in rows) else {}
    )
    axes = [column for column in results if column not in _COLUMNS]
    return Sweep(
        results.reindex(columns=[*_COLUMNS[:2], *axes, *_COLUMNS[2:]]),
        pd.concat(curves, ignore_index=True),
    )


def compare(sweep: Sweep, measure: str = "validation_loss", baseline: str | None = None) -> Any:
    """For each setting, a measure's `mean` and `std` over its finished `seeds`, and how it differs.

    `difference` is from the baseline, by default the first setting that has finished, and `margin`
    is half of its 95% interval. A seed fixes the batches, so differences are paired by seed.
    """
    results = sweep.results
    values = results.pivot(index="setting", columns="seed", values=measure).reindex(
        results.setting.unique()
    )
    baseline = baseline or next(iter(values.dropna(how="all").index), values.index[0])
    require(baseline in values.index, f"the sweep has no setting {baseline!r}")
    differences = values - values.loc[baseline]
    pairs = differences.count(axis=1)
    return pd.DataFrame(
        {
            "mean": values.mean(axis=1),
            "std": values.std(axis=1),
            "seeds": values.count(axis=1),
            "diverged": (results.status == "diverged").groupby(results.setting, sort=False).sum(),
            "difference": differences.mean(axis=1),
            "margin": scipy.stats.t.ppf(0.975, pairs - 1) * differences.std(axis=1) / pairs**0.5,
        }
    )


def least_clear_difference(values: Any) -> float:
    """How far apart two means of a full table [settings, seeds] must be, for 95% confidence over
    all pairs at once: Tukey's test, with seeds as blocks."""
    settings, seeds = values.shape
    if min(settings, seeds) < 2:
        return math.nan
    table, freedom = np.asarray(values), (settings - 1) * (seeds - 1)
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    spread = math.sqrt((residuals**2).sum() / freedom / seeds)
    return float(scipy.stats.studentized_range.ppf(0.95, settings, freedom) * spread)
