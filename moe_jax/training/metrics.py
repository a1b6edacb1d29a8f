"""What is logged about a step, and the files that it goes to."""

import contextlib
import functools
import json
import math
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from moe_jax import routing
from moe_jax.checkpoints.run_folder import RunFolder
from moe_jax.config import Config
from moe_jax.training.knobs import Knobs, split_knobs, with_knobs
from moe_jax.training.optimizer import ByGroup, learning_rate_factor
from moe_jax.training.step import Totals, TrainState
from moe_jax.trees import PyTree

Record = dict[str, PyTree]  # One line of the log.
OnMetrics = Callable[[int, dict[str, float]], object]

NON_CAUSAL_LOSS = "non_causal_loss"
_EVENTS_SUFFIX = ".moe-jax"


@functools.partial(jax.jit, static_argnums=0)
def _measure(
    config: Config, knobs: Knobs, state: TrainState, totals: Totals, norms: ByGroup
) -> Record:
    config = with_knobs(config, knobs)
    step = state.step - 1
    factor = learning_rate_factor(config.optimizer, config.steps, step)
    record: Record = {
        "loss": totals.loss,
        "learning_rate": config.optimizer.learning_rate * factor,
        "grad_norm": norms,
        "skipped_steps": state.skipped,
    }
    if totals.routing is None:
        return record
    load = totals.routing.load
    experts_per_token = load.sum(-1) / jnp.maximum(totals.tokens, 1)
    thetas = [layer.router.params.log_noise for layer in state.model.moe_layers.values()]
    noise = [routing.noise_scale(config.moe, step, theta).mean() for theta in thetas]
    own = {"router_losses": totals.routing.losses, "router_metrics": totals.routing.metrics}
    return record | {
        "balance_loss": totals.routing.balance_loss,
        "z_loss": totals.routing.z_loss,
        "noise_scale": jnp.stack(noise),
        "experts_per_token": experts_per_token,
        "entropy": routing.entropy(load),
        "imbalance": routing.imbalance(load),
        "load_std": routing.load_std(load),
        "dead_experts": routing.dead_experts(load),
        "collapsed": routing.collapsed(load, experts_per_token),
        "dropped": totals.routing.dropped,
        "load": load,
        **{key: values for key, values in own.items() if values},
    }


def step_record(
    config: Config,
    state: TrainState,
    totals: Totals,
    norms: ByGroup,
    is_causal: bool = True,
    own_optimizer: bool = False,
) -> Record:
    """The step that led to `state`, in plain Python values. Lists go by MoE layer."""
    arrays = _measure(*split_knobs(config), state, totals, norms)
    values = jax.tree.map(lambda array: array.tolist(), arrays)
    if own_optimizer:  # Its learning rate is its own affair.
        del values["learning_rate"]
    # Under another name, so that no reader compares it with a language model's loss.
    loss = {"loss" if is_causal else NON_CAUSAL_LOSS: values.pop("loss")}
    return {"step": int(state.step), **loss, **values}


def _strict_json(value: PyTree) -> PyTree:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _scalars(record: Record) -> Iterator[tuple[str, float]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from ((f"{name}/{key}", item) for key, item in value.items())
        elif isinstance(value, list) and name != "load":
            yield from ((f"{name}/moe_layer_{i}", item) for i, item in enumerate(value))
        elif name not in ("step", "time", "load"):
            yield name, value


class Tracker:
    """Calls a user's `on_metrics`, and holds back its error until the run has been saved."""

    def __init__(self, on_metrics: OnMetrics | None) -> None:
        self._on_metrics = on_metrics
        self.error: Exception | None = None

    def write(self, record: Record) -> None:
        if self._on_metrics and not self.error:
            try:
                self._on_metrics(record["step"], dict(_scalars(record)))
            except Exception as error:  # It is the user's code.
                self.error = error


def _remove_own_events(folder: RunFolder, first_line: bytes) -> None:
    """Other programs' files stay. In format 1 ours had no suffix, but began with the log's time."""
    first_time = None
    with contextlib.suppress(ValueError):
        first_time = struct.pack("<d", json.loads(first_line)["time"])
    for path in filter(Path.is_file, folder.tensorboard.glob("events.out.tfevents.*")):
        with path.open("rb") as file:
            start = file.read(256)
        if path.name.endswith(_EVENTS_SUFFIX) or (first_time and first_time in start):
            path.unlink()


class MetricsLog(contextlib.AbstractContextManager):
    """`metrics.jsonl`, and TensorBoard events that mirror it."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        """Opens the log of a run that goes on from `step`. Later lines will be made again."""
        self.last: Record | None = None
        self._folder = folder
        self._file = folder.metrics_file.open("a+b")
        self._file.seek(0)
        _remove_own_events(folder, self._file.readline())
        folder.tensorboard.mkdir(exist_ok=True)
        # This writer has no thread, so a full disk is an error here and not a lost one there.
        self._events = EventsWriter(str(folder.tensorboard.absolute() / "events"), _EVENTS_SUFFIX)
        self._file.seek(0)
        kept = 0
        for line in self._file:
            with contextlib.suppress(ValueError):  # A kill can leave half of the last line.
                record = json.loads(line)
                if line.endswith(b"\n") and record["step"] <= step:
                    kept = self._file.tell()
                    self._mirror(record)
        self._file.truncate(kept)

    def write(self, record: Record) -> None:
        record = _strict_json(record)
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        self._mirror(record)
        self._events.flush()

    def sync(self) -> None:
        """Puts the lines on disk. A checkpoint must not get there before them."""
        os.fsync(self._file.fileno())
        self._folder.upload()

    def _mirror(self, record: Record) -> None:
        self.last = record
        values = [
            Summary.Value(tag=tag, simple_value=math.nan if value is None else value)
            for tag, value in _scalars(record)
        ]
        event = Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values))
        self._events.write_event(event)

    def __exit__(self, *error: object) -> None:
        for file in (self._file, self._events):
            with contextlib.suppress(OSError):  # Each write was flushed, so it has been reported.
                file.close()
