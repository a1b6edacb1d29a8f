"""The training loop: step, log, validate, save.

On an accelerator the host stays one step ahead, so that the device never waits for it.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from signal import SIGTERM
from typing import NamedTuple

import jax

from moe_jax.checkpoints.arrays import Saving
from moe_jax.checkpoints.run_folder import RunFolder
from moe_jax.config import Config
from moe_jax.data import Rows
from moe_jax.errors import Diverged
from moe_jax.limits import memory_limit
from moe_jax.parallel import hosts
from moe_jax.parallel.memory import NOTICEABLE_BYTES, bytes_per_device
from moe_jax.training.lora import with_base
from moe_jax.training.metrics import MetricsLog, Record, Tracker, step_record
from moe_jax.training.program import Program
from moe_jax.training.progress import Progress
from moe_jax.training.signals import deferred_signals
from moe_jax.training.step import TrainState
from moe_jax.training.validation import Validation
from moe_jax.trees import count_bytes

log = logging.getLogger(__name__)

_SPARE_SHARE = 1 / 8  # Of a CPU's memory, for a second copy of the state while it is being saved.


class Result(NamedTuple):
    config: Config  # With all that `init_from` and the tokenizer decided.
    step: int  # The step that is saved.
    last_record: Record | None  # The last line of `metrics.jsonl`, on the leader.
    signal: int | None  # The signal that ended the run early, if one did.


class Run(NamedTuple):
    """What stays the same from step to step."""

    config: Config
    folder: RunFolder
    rows: Rows
    program: Program
    validate: Validation
    is_causal: bool
    own_optimizer: bool
    tracker: Tracker


def _is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


class _Saver:
    """Writes one checkpoint at a time, while training goes on."""

    def __init__(self, run: Run, metrics: MetricsLog | None) -> None:
        self._run = run
        self._metrics = metrics
        self._saving: Saving | None = None
        is_large = count_bytes(run.program.shapes) > _SPARE_SHARE * memory_limit()
        self._waits = bool(hosts.largest(_is_on_cpu() and is_large))

    @property
    def is_writing(self) -> bool:
        return self._saving is not None and self._saving.is_writing

    @property
    def has_failed(self) -> bool:
        return self._saving is not None and self._saving.has_failed

    def begin(self, step: int, state: TrainState) -> None:
        self.finish()
        with hosts.together():
            if self._metrics:
                self._metrics.sync()
        if bytes_per_device(self._run.program.shapes) > NOTICEABLE_BYTES:
            log.info("Saving step %d", step)
        keep = self._run.config.keep_checkpoints
        if state.skipped_in_a_row:  # These weights are suspect, and must not replace good ones.
            keep += 1
        self._saving = self._run.folder.checkpoints.begin_save(step, state, keep)
        if self._waits:
            self.finish()

    def finish(self) -> None:
        """All processes must call it together."""
        saving = self._saving
        self._saving = None
        if saving:
            saving.finish()


@contextlib.contextmanager
def _saver(run: Run, metrics: MetricsLog | None) -> Iterator[_Saver]:
    saver = _Saver(run, metrics)
    try:
        yield saver
    except Exception as error:
        # After another error, the other processes may not be there to finish it with.
        if isinstance(error, Diverged) or jax.process_count() == 1:
            saver.finish()
        raise
    saver.finish()


class _Counter:
    """Reads each step's counts as late as it can, since reading waits for that step."""

    def __init__(self, skipped_in_a_row: int) -> None:
        self.skipped_in_a_row = skipped_in_a_row
        self._unread: list[tuple[jax.Array, jax.Array]] = []
        self.restart()

    def restart(self) -> None:
        self._tokens = 0
        self._start = time.perf_counter()

    def add(self, tokens: jax.Array, skipped_in_a_row: jax.Array) -> None:
        """Takes the step that was just started, and waits for the one before it."""
        self.catch_up()
        self._unread.append((tokens, skipped_in_a_row.copy()))  # The next step consumes the state.

    def catch_up(self) -> None:
        while self._unread:
            tokens, skipped_in_a_row = map(int, self._unread.pop())
            self._tokens += tokens
            self.skipped_in_a_row = skipped_in_a_row

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / (time.perf_counter() - self._start)


def run_steps(run: Run, state: TrainState, metrics: MetricsLog | None) -> Result:
    config = run.config
    program = run.program
    size = config.data.batch_size
    most_skipped = config.optimizer.max_skipped_steps
    step = int(state.step)
    first_step = step + 1
    batch = program.batch(run.rows.__getitem__, step * size, size)
    counter = _Counter(int(state.skipped_in_a_row))
    with (
        deferred_signals() as signals,
        Progress(step, config.steps) as progress,
        _saver(run, metrics) as saver,
    ):
        while True:
            step += 1
            agreed = hosts.largest_later(lambda: (max(signals, default=0), saver.is_writing))
            state, totals, norms = program.step(state, batch)
            batch = program.batch(run.rows.__getitem__, step * size, size)  # While devices work.
            counter.add(totals.tokens, state.skipped_in_a_row)

            is_last = step == config.steps
            validates = is_last or step % config.eval_every == 0
            logs = validates or step % config.log_every == 0
            saves = step % config.checkpoint_every == 0
            may_diverge = counter.skipped_in_a_row + 1 >= most_skipped
            if logs or saves or may_diverge or step == first_step or _is_on_cpu():
                counter.catch_up()
            diverged = counter.skipped_in_a_row >= most_skipped
            record = None
            if logs or diverged:
                speed = counter.tokens_per_second
                whole = state._replace(model=with_base(state.model, program.base))
                record = step_record(config, whole, totals, norms, run.is_causal, run.own_optimizer)
                record |= {"tokens_per_second": speed, "time": time.time()}
                if validates:
                    record |= run.validate(state.model)
                if metrics:
                    metrics.write(record)
                    run.tracker.write(record)
                if run.tracker.error:
                    signals.append(SIGTERM)  # So that all hosts save and stop at the same step.
            progress.update(step, record)
            if diverged:
                if metrics:
                    metrics.sync()
                raise Diverged(
                    f"stopped at step {step}: {counter.skipped_in_a_row} steps in a row had "
                    "non-finite gradients; try a lower optimizer.learning_rate in a new --workdir, "
                    "whose init_from may be this one"
                )

            signal, is_writing = agreed()
            if not is_writing or saver.has_failed:
                saver.finish()
            if is_last or signal or (saves and not counter.skipped_in_a_row):
                saver.begin(step, state)
            if is_last or signal:
                last_record = metrics.last if metrics else None
                return Result(config, step, last_record, None if is_last else signal)
            if record or step == first_step:  # The first step's time is mostly set-up.
                counter.restart()
