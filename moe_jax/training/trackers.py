"""Sends a run's metrics to Weights & Biases. Any other tracker takes an `on_metrics` of its own."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from moe_jax.errors import RunError, first_line, import_extra
from moe_jax.parallel import hosts
from moe_jax.training.metrics import OnMetrics


@contextlib.contextmanager
def weights_and_biases(project: str, workdir: str | Path) -> Iterator[OnMetrics | None]:
    """Gives the `on_metrics` for `train`.

    Each start of a run is an entry of its own, in a group that is named after the run's folder.
    """
    wandb = import_extra("wandb", "wandb")
    if not hosts.is_leader():
        yield None
        return
    name = Path(os.path.abspath(workdir)).name
    try:
        entry = wandb.init(project=project, group=name, name=name)
    except wandb.Error as error:
        raise RunError(f"cannot log to Weights & Biases: {first_line(error)}") from None
    with entry:
        yield lambda step, metrics: entry.log(metrics, step=step)
