"""A sweep's folder, read as tables. Needs the `analysis` extra."""

import json
import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.stats

from moe_jax.checkpoints.run_folder import RunFolder, changed_settings
from moe_jax.config import Config, is_argument
from moe_jax.derived import name_for
from moe_jax.errors import InputError, import_extra, require
from moe_jax.files import read_versioned, replacing, visible_files
from moe_jax.schema import Fields, flatten
from moe_jax.training.metrics import NON_CAUSAL_LOSS, Record

if TYPE_CHECKING:
    import pandas as pd
else:
    pd = import_extra("pandas", "analysis")

log = logging.getLogger(__name__)

SWEEP_VERSION = 1
CELLS = "cells"
DIVERGED_FILE = "diverged.json"
_INDEX_FILE = "sweep.json"
_VERSION_KEY = "moe_jax_sweep_version"
_ROUTING = ("entropy", "imbalance", "dead_experts", "experts_per_token")
OWN_PREFIX = "router/"  # Of the columns for a router's own losses and metrics.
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
    "held_out_text",
    "folder",
)
_FIELDS = flatten(Config().to_dict())
_SAMPLE_FIELDS = (
    "eval_batches",
    "eval_spans",
    "eval_span_tokens",
    "data.batch_size",
    "data.seq_len",
)
_ROUNDING = 1e-4  # In nats. The same sums in another order differ by less.


class Sweep(NamedTuple):
    """Two pandas tables. A *setting* is a cell's place on every axis but the seed."""

    results: pd.DataFrame  # A row for each cell.
    curves: (
        pd.DataFrame
    )  # A row for each logged step of each cell. Routing is averaged over layers.


def setting_name(labels: dict[str, str]) -> str:
    """Such as "top_k=2, slow decay". A named setting speaks for itself."""

    def part(axis: str, label: str) -> str:
        if is_argument(axis):
            return f"{axis.rpartition('.')[2]}={label}"
        return f"{axis.split('.', 1)[-1]}={label}" if axis in _FIELDS else label

    return ", ".join(map(part, labels, labels.values(), strict=True)) or "all"


def own_measures(sweep: Sweep) -> list[str]:
    """The columns that only some sweeps have: what their routers logged themselves."""
    return [name for name in sweep.curves if name.startswith(OWN_PREFIX) or name == NON_CAUSAL_LOSS]


def final_loss(config: Config, record: Record) -> float | None:
    """Of a run's last line, held out if it can be. None if it is far worse than a uniform guess."""
    loss = record.get("validation_loss", record.get("loss", record.get(NON_CAUSAL_LOSS)))
    limit = 1.5 * math.log(max(config.model.vocab_size, 2))
    return loss if loss is not None and loss < limit else None


def check_folder(root: Path) -> None:
    """Refuses a folder that holds something else, since corpora leave out a sweep's folder."""
    require(not root.is_file(), f"{root} is a file, not a folder")
    others = [name for name in visible_files(root) if name != f"{_INDEX_FILE}.partial"]
    if _INDEX_FILE in others:
        _read_index(root)
    elif others:
        raise InputError(f"{root} is no sweep but has {others[0]}; choose a new or empty folder")


def _common_validation(cells: list) -> dict[str, int]:
    """The fields that score these cells on one sample, as large as the largest of their own."""
    samples = {tuple((_FIELDS | fields)[name] for name in _SAMPLE_FIELDS) for *_, fields in cells}
    own = [
        Config.from_dict(dict(zip(_SAMPLE_FIELDS, s, strict=True))).validation_sample
        for s in samples
    ]
    span_tokens = max(tokens for _, tokens in own)
    total = max(spans * tokens for spans, tokens in own)
    return {"eval_spans": -(-total // span_tokens), "eval_span_tokens": span_tokens}


def _settle_validation(root: Path, cells: list, index: Fields | None) -> dict[str, int]:
    """Once a cell has begun, the sample stays, however the grid grows."""
    wanted = _common_validation(cells)
    if not index or not any(_records(RunFolder(root / CELLS / c[0])) for c in index["cells"]):
        return wanted
    kept = index.get("validation") or _common_validation(index["cells"])
    require(
        wanted["eval_span_tokens"] <= kept["eval_span_tokens"],
        f"this sweep's cells are scored on spans of {kept['eval_span_tokens']} tokens, so a longer "
        "data.seq_len could not be compared with them. Choose another --workdir",
    )
    return kept


def write_index(root: Path, cells: list[tuple[str, dict[str, str], int, Fields]]) -> dict[str, int]:
    """Notes each cell's name, labels, seed and fields. A cell that has begun keeps its fields, or
    cells run at different times would be compared as if they had one base.

    Returns the fields that have all cells scored on the same held-out text.
    """
    cells = json.loads(
        json.dumps(cells, default=lambda v: v.item() if hasattr(v, "item") else str(v))
    )
    index = _read_index(root) if (root / _INDEX_FILE).exists() else None
    earlier = {name: fields for name, *_, fields in index["cells"]} if index else {}
    defaults = json.loads(json.dumps(_FIELDS))
    for name, *_, fields in cells:
        if name in earlier and _records(RunFolder(root / CELLS / name)):
            old = defaults | earlier[name]
            new = defaults | fields
            changes = changed_settings(old, new)
            # A run that is made longer has another schedule than one that began so long.
            if old["steps"] != new["steps"]:
                changes.append(f"steps={old['steps']}, not {new['steps']}")
            require(not changes, f"cell {name} has {'; '.join(changes)}. Choose another --workdir")
    if dropped := len(earlier.keys() - {name for name, *_ in cells}):
        log.info(
            "%d cells are no longer in the grid. They stay on disk, but leave the results", dropped
        )
    validation = _settle_validation(root, cells, index)
    with replacing(root / _INDEX_FILE) as file:
        values = {_VERSION_KEY: SWEEP_VERSION, "cells": cells, "validation": validation}
        file.write(json.dumps(values).encode())
    return validation


def _read_index(root: Path) -> Fields:
    return read_versioned(root / _INDEX_FILE, _VERSION_KEY, SWEEP_VERSION, "sweep")


def _records(run: RunFolder) -> list[Record]:
    lines = run.metrics_file.read_bytes().split(b"\n")[:-1] if run.metrics_file.exists() else []
    return list(map(json.loads, lines))


def _own_values(record: Record) -> Record:
    values = record.get("router_losses", {}) | record.get("router_metrics", {})
    own = {OWN_PREFIX + name: value for name, value in values.items()}
    return own | {name: record[name] for name in record.keys() & {NON_CAUSAL_LOSS}}


def _curve(records: list[Record]) -> pd.DataFrame:
    names = ["step", "loss", "validation_loss", "tokens_per_second", *_ROUTING]
    names += _own_values(records[-1]) if records else ()
    rows = (record | _own_values(record) for record in records)
    return pd.DataFrame(
        [[np.mean(np.array(row.get(name), float)) for name in names] for row in rows],
        columns=names,
        dtype=float,
    )


def _outcome(run: RunFolder, records: list[Record], curve: pd.DataFrame) -> Fields:
    if not records:
        return {"status": "pending"}
    stored = run.read()
    config = stored.config
    last = records[-1]
    outcome = {"step": last["step"], "skipped_steps": last["skipped_steps"]}
    if (run.path / DIVERGED_FILE).exists():
        return outcome | {"status": "diverged"}
    if not last["step"] == run.checkpoints.latest() == config.steps:
        return outcome | {"status": "unfinished"}
    if final_loss(config, last) is None:
        return outcome | {"status": "diverged"}
    # One batch varies much, so each of these is a mean over a stretch of the run.
    late = curve[curve.step > 0.9 * config.steps]
    early = curve[curve.step.between(0.15 * config.steps, 0.35 * config.steps)]
    return (
        outcome
        | late[["loss", *_ROUTING, *_own_values(last)]].mean().to_dict()
        | {
            "status": "finished",
            "held_out_text": "t" + name_for(stored.corpus_digest, config.validation_sample)[:7],
            "validation_loss": last.get("validation_loss"),
            "early_loss": early.loss.mean(),
            "largest_rise": (curve.loss - curve.loss.cummin()).max(),
            "tokens_per_second": curve.tokens_per_second.median(),
        }
    )


def read_sweep(workdir: str | Path) -> Sweep:
    """What a sweep's cells have logged so far."""
    root = Path(workdir).expanduser()
    rows = []
    curves = []
    axes: dict[str, None] = {}
    for number, (name, labels, seed, _) in enumerate(_read_index(root)["cells"]):
        run = RunFolder(root / CELLS / name)
        records = _records(run)
        curve = _curve(records)
        place = {"setting": setting_name(labels), "seed": seed}
        outcome = _outcome(run, records, curve)
        on_axes = {f"axis {axis}" if axis in _COLUMNS else axis: on for axis, on in labels.items()}
        axes |= dict.fromkeys(on_axes)
        rows.append({"cell": number, "folder": f"{CELLS}/{name}"} | place | outcome | on_axes)
        curves.append(curve.assign(**place, status=outcome["status"]))
    sweep = Sweep(pd.DataFrame(rows), pd.concat(curves, ignore_index=True))
    columns = [*_COLUMNS[:2], *axes, *_COLUMNS[2:], *own_measures(sweep)]
    results = sweep.results.reindex(columns=columns).astype({"validation_loss": float})
    return sweep._replace(results=results)


def compare(
    sweep: Sweep, measure: str = "validation_loss", baseline: str | None = None
) -> pd.DataFrame:
    """For each setting, a measure's `mean` and `std` over its finished `seeds`, and how it differs.

    `difference` is from the baseline, by default the first setting that has finished, and `margin`
    is half of its 95% interval. A seed fixes the batches, so differences are paired by seed. Cells
    that were scored on other text or tokens than the baseline have no difference.
    """
    results = sweep.results
    values, texts = (
        results.pivot(index="setting", columns="seed", values=name).reindex(
            results.setting.unique()
        )
        for name in (measure, "held_out_text")
    )
    baseline = baseline or next(iter(values.dropna(how="all").index), values.index[0])
    require(baseline in values.index, f"the sweep has no setting {baseline!r}")
    differences = values - values.loc[baseline]
    if measure.endswith("loss"):
        differences = differences.where(texts == texts.loc[baseline])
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


def least_clear_difference(values: pd.DataFrame) -> float:
    """How far apart two means of a full table [settings, seeds] must be, for 95% confidence over
    all pairs at once: Tukey's test, with seeds as blocks."""
    settings, seeds = values.shape
    if min(settings, seeds) < 2:
        return math.nan
    table = np.asarray(values)
    freedom = (settings - 1) * (seeds - 1)
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    spread = math.sqrt((residuals**2).sum() / freedom / seeds)
    least = float(scipy.stats.studentized_range.ppf(0.95, settings, freedom) * spread)
    return max(least, _ROUNDING)
