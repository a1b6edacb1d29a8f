"""The quick start with AdamW and with Muon: the held-out loss that each reaches, and the seconds of
the whole `moe-jax train` command. An argument sets the number of seeds."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from commands import measure
from common import table

EXPERIMENTS = Path(__file__).resolve().parents[2] / "experiments"
RECIPES = {name: [f"--config={EXPERIMENTS / name}"] for name in ("quickstart.py", "muon.py")}
SEEDS = range(int(sys.argv[1]) if sys.argv[1:] else 3)


def trained(flags):
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = measure(["train", f"--workdir={folder}", *flags])
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
    return last["step"], last["validation_loss"], seconds


def main():
    trained([*RECIPES["muon.py"], "--config.steps=1"])  # Fills the caches.
    results = {name: [] for name in RECIPES}
    for seed in SEEDS:
        for name, flags in RECIPES.items():
            results[name].append(trained([*flags, f"--config.seed={seed}"]))
    row = table("Means over seeds", "Recipe", "Steps", "Held-out loss", "Seconds")
    for name, own in results.items():
        steps, loss, seconds = map(statistics.mean, zip(*own, strict=True))
        row(name, steps, f"{loss:.3f}", f"{seconds:.0f}")


if __name__ == "__main__":
    main()
