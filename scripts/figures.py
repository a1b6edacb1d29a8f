"""Draws the figures of docs/findings.md, from the sweeps under the folder that is given."""

import sys
from pathlib import Path

from moe_jax.analysis.sweep_report import plot_results
from moe_jax.analysis.sweeps import read_sweep

MEASURES = {
    "noise_decay": ("validation_loss", "early_loss", "entropy"),
    "top_k": ("validation_loss", "early_loss"),
    "balance": ("validation_loss", "entropy", "imbalance"),
    "optimizer_groups": ("validation_loss", "largest_rise", "entropy"),
}

for name, measures in MEASURES.items():
    figure = plot_results(read_sweep(Path(sys.argv[1]) / name), measures)
    figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / f"{name}.png", dpi=90)
