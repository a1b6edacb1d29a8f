"""Progress on standard error: a bar in a terminal, and a line now and then in a log file."""

import contextlib
import logging
import math
import statistics
import time

from rich import progress
from rich.console import Console

from moe_jax.parallel import hosts
from moe_jax.training.metrics import NON_CAUSAL_LOSS, Record

log = logging.getLogger(__name__)

_BAR_SECONDS = 0.25
_LINE_SECONDS = 10.0


def _describe(record: Record) -> str:
    name = "loss" if "loss" in record else NON_CAUSAL_LOSS
    parts = [f"{name} {record[name]:.3f}", f"{record['tokens_per_second']:,.0f} tokens/s"]
    if "entropy" in record:
        parts.append(f"entropy {statistics.fmean(record['entropy']):.2f} bits")
    return "  ".join(parts)


class Progress(contextlib.AbstractContextManager):
    def __init__(self, done: int, steps: int) -> None:
        console = Console(stderr=True)
        self._steps = steps
        self._shown = -math.inf
        self._bar = progress.Progress(
            progress.BarColumn(12),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            progress.TextColumn("{task.description}"),
            console=console,
            auto_refresh=False,  # Its thread would take the GIL from the CPU kernels' callers.
            disable=not (console.is_terminal and hosts.is_leader()),
        )
        self._task = self._bar.add_task("", total=steps, completed=done)
        self._bar.start()

    def update(self, step: int, record: Record | None) -> None:
        """Notes a finished step, and its record if it is a logged one."""
        text = _describe(record) if record else None
        waited = time.monotonic() - self._shown
        if not self._bar.disable:
            self._bar.update(self._task, completed=step, description=text)
            if waited > _BAR_SECONDS:
                self._bar.refresh()
                self._shown = time.monotonic()
        elif text and (waited > _LINE_SECONDS or step == self._steps):
            log.info("Step %d/%d  %s", step, self._steps, text)
            self._shown = time.monotonic()

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
