"""Starts or resumes a run.

Every process of a many-host run goes through it. The leader alone writes the config and the logs.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import optax

from moe_jax.checkpoints.adapted_step import as_base
from moe_jax.checkpoints.bucket_run import open_run
from moe_jax.checkpoints.dtypes import held_in
from moe_jax.checkpoints.hf_config import write_generation_settings
from moe_jax.checkpoints.run_folder import RunFolder, StoredRun
from moe_jax.config import Config
from moe_jax.data import Corpus, open_corpus, training_rows
from moe_jax.errors import Diverged, InputError, RunError, require
from moe_jax.experts.forms import expert_form, is_fully_fused
from moe_jax.kernels.backends import check_device, choose_backend
from moe_jax.model import Router, Transformer, count_parameters
from moe_jax.model.causality import trains_causally
from moe_jax.model.surgery import with_moe_settings
from moe_jax.parallel import hosts
from moe_jax.parallel.mesh import check_mesh, make_mesh
from moe_jax.registry import ROUTERS
from moe_jax.schema import Value
from moe_jax.training.knobs import MOE_KNOB_FIELDS
from moe_jax.training.lora import with_base
from moe_jax.training.metrics import NON_CAUSAL_LOSS, MetricsLog, OnMetrics, Tracker
from moe_jax.training.program import OwnParts, Program
from moe_jax.training.start import Start, settle
from moe_jax.training.step import TrainState
from moe_jax.training.stepping import Result, Run, run_steps
from moe_jax.training.validation import Validation
from moe_jax.trees import named_leaves, shapes_of

log = logging.getLogger(__name__)


def train(
    settings: Config | Mapping[str, Value],
    workdir: str | Path,
    *,
    model: Transformer | None = None,
    optimizer: optax.GradientTransformation | None = None,
    on_metrics: OnMetrics | None = None,
) -> Result:
    """Trains in `workdir` up to `steps`, from its newest checkpoint if it has one.

    Args:
        settings: a `Config`, or fields by dotted name. On resuming, a field that is not given keeps
            the run's own value.
        workdir: the run's folder, which may be in a bucket, as in `gs://BUCKET/PATH`.
        model: a model in memory to start from, which is left as it is. If you have replaced some of
            its modules by hand, give it again to resume.
        optimizer: any Optax optimizer, in place of the config's AdamW with its schedule and its
            clipping. Give it again to resume.
        on_metrics: is called with each logged step's number and its metrics as a flat dict, as
            for a tracker. With many hosts, only the first calls it. If it raises an error, the run
            is saved and stopped, and `train` then raises that error.
    """
    own_optimizer = optimizer is not None
    with hosts.together():
        folder = open_run(workdir)
        start = settle(settings, folder, model, own_optimizer)
        config = start.config
        check_mesh(config, jax.device_count(), jax.process_count())
        backend = choose_backend(config.moe.backend, config.model.dtype)
        check_device(backend)
        corpus = open_corpus(config.data, start.tokenizer, start.data_version)
        rows = training_rows(corpus, config.data, config.seed, start.data_version)
        mesh = make_mesh(*config.mesh.shape)
        like = None
        if model and start.changes:
            names = (field.removeprefix("moe.") for field in MOE_KNOB_FIELDS)
            knobs = {name: getattr(config.moe, name) for name in names}
            like = held_in(with_moe_settings(shapes_of(model), **knobs), "float32")
        program = Program(config, mesh, OwnParts(like, optimizer), start.source)
        program.check_memory()
        shapes = with_base(program.shapes.model, program.base)
        is_causal = trains_causally(shapes)
        base = as_base(start.source) if start.source and config.finetune.is_lora else None

    stored = StoredRun(
        config,
        corpus.digest,
        start.data_version,
        start.init_commit,
        start.changes,
        start.began_in_memory,
        own_optimizer,
        base,
    )
    validate = Validation(corpus, config, program)
    tracker = Tracker(on_metrics)
    run = Run(config, folder, rows, program, validate, is_causal, own_optimizer, tracker)
    with _naming_what_is_saved(folder), _opened(folder, stored, start) as metrics:
        _introduce(run, start, corpus, backend)
        done = folder.checkpoints.latest()
        if done and model:
            log.warning("%s has weights of its own, so the given model's are not used", folder)
        if done and own_optimizer:
            _check_same_optimizer(folder, done, program.shapes)
        if done == config.steps:
            log.info("The run is complete. Raise --config.steps to go on")
            return Result(config, done, metrics.last if metrics else None, None)
        log.info("Compiling")
        with hosts.together():
            program.compile_step(rows[0])
            program.read_base()
        if done:
            log.info("Resuming from step %d", done)
            state = folder.checkpoints.restore(done, program.shapes)
        else:
            state = program.init()
        result = run_steps(run, state, metrics)
    if tracker.error:
        raise tracker.error
    return result


def _check_same_optimizer(folder: RunFolder, step: int, state: TrainState) -> None:
    stored = {name for name in folder.checkpoints.names(step) if name.startswith("moments.")}
    is_same = stored == named_leaves({"moments": state.moments}).keys()
    require(is_same, f"the run in {folder} was trained with another kind of optimizer")


def _copy_model_files(folder: RunFolder, start: Start) -> None:
    """What a model needs beside its weights, so that the run outlives its sources."""
    start.tokenizer.save(folder.tokenizer)
    write_generation_settings(folder.path, start.source.generation if start.source else {})


@contextlib.contextmanager
def _opened(folder: RunFolder, run: StoredRun, start: Start) -> Iterator[MetricsLog | None]:
    """Claims the folder, if all processes are on the same run. Gives the leader the log."""
    if not hosts.same_everywhere(run.settings()):
        raise InputError("the processes were given different configs")
    if not hosts.same_everywhere(run.corpus_digest):
        raise InputError("the processes have different text at data.path")
    with contextlib.ExitStack() as stack:
        metrics = None
        with hosts.together():
            if hosts.is_leader():
                before = folder.begun()
                stack.enter_context(folder.claim(run))
                if not folder.begun():
                    _copy_model_files(folder, start)
                elif before and before.config.data.tokenizer != folder.read().config.data.tokenizer:
                    start.tokenizer.save(folder.tokenizer)  # Such as one with another template.
                metrics = stack.enter_context(MetricsLog(folder, folder.checkpoints.latest()))
                folder.upload()
        with hosts.together():
            if not hosts.is_leader():
                folder.refresh()
        seen = folder.config_file.exists(), folder.checkpoints.latest()
        if not hosts.same_everywhere(repr(seen)):
            raise InputError(f"all processes must share the folder {folder}")
        yield metrics


@contextlib.contextmanager
def _naming_what_is_saved(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (RunError, OSError, jax.errors.JaxRuntimeError) as error:
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"cannot write in {folder}: {error.strerror}"
        elif not isinstance(error, RunError):
            cause = hosts.explain(error)
        left = "Its checkpoints are as they were"
        with contextlib.suppress(RunError):  # A bucket may be out of reach.
            saved = folder.checkpoints.latest()
            left = f"The checkpoint of step {saved} is intact" if saved else "No step was saved"
        raise (Diverged if isinstance(error, Diverged) else RunError)(f"{cause}. {left}") from None


def _introduce(run: Run, start: Start, corpus: Corpus, backend: str) -> None:
    config = run.config
    shapes = run.program.shapes
    names = [domain.name for domain in corpus.domains]
    log.info(
        "Corpus: %s tokens for training and %s held out, from %s",
        f"{sum(d.boundary - d.start for d in corpus.domains):,}",
        f"{sum(d.end - d.boundary for d in corpus.domains):,}",
        ", ".join(names) if len(names) <= 8 else f"{len(names)} domains",
    )
    total, active = count_parameters(with_base(shapes.model, run.program.base))
    moe = config.moe
    kind = f"top-{moe.top_k} of {moe.num_experts} experts" if shapes.model.moe_layers else "dense"
    backend += " backend"
    if backend == "cpu backend" and not is_fully_fused(expert_form(moe)):
        backend += ", with this form of experts on xla"
    log.info("Model: %s", f"{total:,} parameters, {active:,} active; {kind}; {backend}")
    is_upcycled = start.source and not start.source.model.moe_layers and shapes.model.moe_layers
    if is_upcycled and ROUTERS[moe.router].choose is not Router.choose:
        log.warning("Unless this router's gates sum to 1, the model starts unlike the dense one")
    if config.init_from or start.began_in_memory:
        trained = sum(leaf.size for leaf in jax.tree.leaves(run.program.gradient_shapes))
        how = f"at a learning rate of {config.optimizer.learning_rate:g}"
        log.info(
            "From %s: training %s parameters, %s",
            config.init_from or "the model in memory",
            f"{trained:,}",
            "with the given optimizer" if run.own_optimizer else how,
        )
    if not run.is_causal:
        log.warning(
            "In training this router sees later tokens, so that loss is logged as %s. "
            "The held-out loss is causal, and is the one to compare",
            NON_CAUSAL_LOSS,
        )
