"""The training loop: start or resume, step, log, validate, save."""

import dataclasses
import functools
import logging
import os
import time
from pathlib import Path
from typing import NamedTuple

import jax

from moe_jax.checkpoints.run_folder import RunFolder, StoredRun
from moe_jax.config import Config
from moe_jax.data import Batch, Corpus, load_tokenizer, open_corpus, read_batch, training_rows
from moe_jax.errors import InputError, RunError
from moe_jax.experts.apply import choose_backend
from moe_jax.model import count_parameters
from moe_jax.training.metrics import MetricsLog, Record, step_record
from moe_jax.training.progress import Progress
from moe_jax.training.signals import deferred_signals
from moe_jax.training.step import TrainState, init_state, train_step
from moe_jax.training.validation import Validation

log = logging.getLogger(__name__)

_BYTES_PER_PARAMETER = 16  # Weight, gradient and two moments in float32.


class Result(NamedTuple):
    step: int  # The step that is saved.
    last_record: Record | None  # The last line of `metrics.jsonl`.
    signal: int | None  # The signal that ended the run early, if one did.


def train(config: Config, workdir: str | Path) -> Result:
    """Trains in `workdir` up to `config.steps`, from its newest checkpoint if it has one."""
    backend = choose_backend(config.moe.backend, config.model.dtype)
    tokenizer = load_tokenizer(config.data.tokenizer)
    vocab_size = max(config.model.vocab_size, tokenizer.vocab_size)
    config = dataclasses.replace(
        config, model=dataclasses.replace(config.model, vocab_size=vocab_size)
    )
    corpus = open_corpus(config.data, tokenizer)
    shapes = jax.eval_shape(functools.partial(init_state, config))
    _check_memory(shapes)

    folder = RunFolder(workdir)
    try:
        with (
            folder.claim(StoredRun(config, corpus.digest)) as done,
            MetricsLog(folder, done) as metrics,
        ):
            _introduce(config, corpus, shapes, backend)
            if done == config.steps:
                log.info("The run is complete. Raise --config.steps to go on")
                return Result(done, metrics.last, None)
            if done:
                log.info("Resuming from step %d", done)
                state = folder.checkpoints.restore(done, shapes)
            else:
                tokenizer.save(folder.tokenizer)
                state = jax.jit(init_state, static_argnums=0)(config)
            return _run_steps(config, corpus, state, folder, metrics)
    except (RunError, OSError) as error:
        cause = (
            f"cannot write in {folder.path}: {error.strerror}"
            if isinstance(error, OSError)
            else error
        )
        saved = folder.checkpoints.steps()
        left = f"The checkpoint of step {saved[-1]} is intact" if saved else "No step was saved"
        raise RunError(f"{cause}. {left}") from None


def _run_steps(
    config: Config, corpus: Corpus, state: TrainState, folder: RunFolder, metrics: MetricsLog
) -> Result:
    rows, size = training_rows(corpus, config.data.seq_len, config.seed), config.data.batch_size

    def batch_after(steps: int) -> Batch:
        return read_batch(rows[i] for i in range(steps * size, (steps + 1) * size))

    take_step = jax.jit(functools.partial(train_step, config), donate_argnums=0)
    validate, step = Validation(corpus, config), int(state.step)
    batch, first_step, tokens, seconds = batch_after(step), step + 1, 0, 0.0
    with deferred_signals() as signals, Progress(step, config.steps) as progress:
        while True:
            start, step, tokens = time.perf_counter(), step + 1, tokens + int(batch.lengths.sum())
            state, totals, norms = take_step(state, batch)
            batch = batch_after(step)  # While an accelerator works.
            skipped_in_a_row = int(state.skipped_in_a_row)
            seconds += time.perf_counter() - start

            is_last = step == config.steps
            diverged = skipped_in_a_row >= config.optimizer.max_skipped_steps
            validates = is_last or step % config.eval_every == 0
            record = None
            if validates or diverged or step % config.log_every == 0:
                record = step_record(config, state, totals, norms)
                record |= {"tokens_per_second": tokens / seconds, "time": time.time()}
                metrics.write(record | (validate(state.model) if validates else {}))
            if record or step == first_step:  # The first step's time is mostly compilation.
                tokens, seconds = 0, 0.0
            progress.update(step, record)
            if diverged:
                raise RunError(
                    f"stopped at step {step}: {skipped_in_a_row} steps in a row had non-finite "
                    "gradients; a lower optimizer.learning_rate may help"
                )

            stops = is_last or bool(signals)
            # While steps are being skipped the weights are suspect, and must not replace good ones.
            if stops or (step % config.checkpoint_every == 0 and not skipped_in_a_row):
                metrics.sync()
                folder.checkpoints.save(
                    step, state, config.keep_checkpoints + bool(skipped_in_a_row)
                )
            if stops:
                return Result(step, metrics.last, None if is_last else signals[0])


def _check_memory(shapes: TrainState) -> None:
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", host_memory)
    parameters = count_parameters(shapes.model).total
    if parameters * _BYTES_PER_PARAMETER > available:
        raise InputError(
            f"{parameters:,} parameters need {parameters * _BYTES_PER_PARAMETER / 1e9:,.1f} GB "
            f"to train, and the device has {available / 1e9:,.1f} GB"
        )


def _introduce(config: Config, corpus: Corpus, shapes: TrainState, backend: str) -> None:
    names = [domain.name for domain in corpus.domains]
    log.info(
        "Corpus: %s tokens for training and %s held out, from %s",
        f"{sum(d.boundary - d.start for d in corpus.domains):,}",
        f"{sum(d.end - d.boundary for d in corpus.domains):,}",
        ", ".join(names) if len(names) <= 8 else f"{len(names)} domains",
    )
    total, active = count_parameters(shapes.model)
    log.info(
        "Model: %s parameters, %s active; top-%d of %d experts; %s backend",
        *(f"{total:,}", f"{active:,}", config.moe.top_k, config.moe.num_experts, backend),
    )
