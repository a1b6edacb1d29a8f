"""A sweep's folder, read as tables. Needs the `analysis` extra."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from moe_jax.checkpoints.run_folder import RunFolder
from moe_jax.checkpoints.tensors import read_json
from moe_jax.config import Config, flatten, require
from moe_jax.errors import import_extra
from moe_jax.files import replacing

pd = import_extra("pandas", "analysis")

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
        f"{axis.rpartition('.')[2]}={label}" if axis in _FIELDS else label
        for axis, label in labels.items()
    )
    return ", ".join(parts) or "all"


def blew_up(config: Config, loss: float | None) -> bool:
    """Whether a final loss is far worse than a uniform guess."""
    return loss is None or not loss < 1.5 * math.log(max(config.model.vocab_size, 2))


def check_folder(root: Path) -> None:
    """Refuses a folder in which a sweep would overwrite something else."""
    require(not root.is_file(), f"{root} is a file, not a folder")
    if (root / _INDEX_FILE).exists():
        _read_index(root)
        return
    for name in ("results.csv", "report.html", "config.json"):
        require(not (root / name).exists(), f"{root} is no sweep but has {name}; choose another")


def write_index(root: Path, cells: list[tuple[str, dict[str, str], int]]) -> None:
    with replacing(root / _INDEX_FILE) as file:
        file.write(json.dumps({_VERSION_KEY: SWEEP_VERSION, "cells": cells}).encode())


def _read_index(root: Path) -> list:
    index = read_json(root / _INDEX_FILE)
    require(_VERSION_KEY in index, f"{root / _INDEX_FILE} is not a moe-jax sweep's")
    require(index[_VERSION_KEY] == SWEEP_VERSION, f"{root} is a sweep that needs a newer moe-jax")
    return index["cells"]


def _curve(run: RunFolder) -> Iterator[dict[str, Any]]:
    lines = run.metrics_file.read_bytes().split(b"\n")[:-1] if run.metrics_file.exists() else []
    for record in map(json.loads, lines):
        names = ("step", "loss", "validation_loss", "skipped_steps", "tokens_per_second", *_ROUTING)
        yield {name: np.mean(np.array(record.get(name), float)) for name in names}


def _outcome(run: RunFolder, curve: Any) -> dict[str, Any]:
    if curve.empty:
        return {"status": "pending"}
    config, last = run.read().config, curve.iloc[-1]
    outcome = {"step": int(last.step), "skipped_steps": int(last.skipped_steps)}
    if (run.path / DIVERGED_FILE).exists():
        return outcome | {"status": "diverged"}
    if run.checkpoints.latest() < config.steps:
        return outcome | {"status": "unfinished"}
    if blew_up(config, last.validation_loss if config.data.validation_fraction else last.loss):
        return outcome | {"status": "diverged"}
    # One batch is noisy, so each of these is a mean over a stretch of the run.
    late = curve[curve.step > 0.9 * config.steps]
    early = curve[curve.step.between(0.15 * config.steps, 0.35 * config.steps)]
    return (
        outcome
        | late[["loss", *_ROUTING]].mean().to_dict()
        | {
            "status": "finished",
            "validation_loss": last.validation_loss,
            "early_loss": early.loss.mean(),
            "largest_rise": (curve.loss - curve.loss.cummin()).max(),
            "tokens_per_second": curve.tokens_per_second.median(),
        }
    )


def read_sweep(workdir: str | Path) -> Sweep:
    """What a sweep's cells have logged so far."""
    root, rows, curves = Path(workdir).expanduser(), [], []
    for number, (name, labels, seed) in enumerate(_read_index(root)):
        run = RunFolder(root / CELLS / name)
        curve, place = pd.DataFrame(_curve(run)), {"setting": setting_name(labels), "seed": seed}
        row = {"cell": number, **place, **_outcome(run, curve), "folder": f"{CELLS}/{name}"}
        rows.append(
            row
            | {
                f"axis {axis}" if axis in _COLUMNS else axis: label
                for axis, label in labels.items()
            }
        )
        curves.append(curve.assign(**place, status=row["status"]))
    results = pd.DataFrame(rows)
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
