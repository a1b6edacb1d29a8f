"""Replaces experts under traffic, one at a time and in stages."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import pydantic

from moe_jax.errors import InputError, first_line, require
from moe_jax.experts import ExpertParams
from moe_jax.files import read_versioned, replacing
from moe_jax.inference.runner import Batch, Runner
from moe_jax.offload.store import ExpertStore, outputs_of
from moe_jax.operations.candidates import (
    EXPERT_FILE,
    as_candidate,
    is_in_checkpoint,
    is_original,
    is_whole,
)
from moe_jax.operations.health import Health, is_finite, probe_inputs
from moe_jax.operations.identity import served_digest, weights_digest
from moe_jax.operations.old_int8 import converted_file, old_digest
from moe_jax.operations.settings import RolloutSettings
from moe_jax.operations.trials import Evidence
from moe_jax.routing import Routing

log = logging.getLogger(__name__)

STATE_FILE = "rollout.json"
STATE_VERSION = 1
_SAVE_SECONDS = 5
_MOST_EVIDENCE = 4

Status = Literal["none", "running", "finished", "rolled back", "aborted"]


class State(pydantic.BaseModel):
    moe_jax_rollout_version: int = STATE_VERSION
    model: str  # A digest of its routers and dtype.
    weights: str | None = None  # Of the whole checkpoint that the new experts were rolled onto.
    installed: dict[int, str] = {}  # By key, the files from rollouts that finished.
    status: Status = "none"
    cause: str = ""
    candidate: str = ""
    experts: list[tuple[int, str]] = []  # The latest rollout's keys and files.
    done: int = 0  # How many of them are through.
    stage: int = 0
    seconds: float = 0  # That this stage has run.
    evidence: Evidence = Evidence()

    @property
    def files(self) -> dict[int, str]:
        """Those that stand in the checkpoint's place."""
        return self.installed | dict(self.experts[: self.done] if self.status == "running" else [])


def _digest(store: ExpertStore) -> str:
    """Of the routers and the experts' dtypes. Even the oldest states have it."""
    shapes = []
    for like in store.pieces.distinct_expert_likes:
        for weight in like:
            shapes += [(array.shape, weight.dtype) for array in jax.tree.leaves(weight)]
    return served_digest(store.loaded.model, shapes)


class Rollout:
    """Replaces a served model's experts in stages.

    Each stage is written to disk before it takes effect, and a restart goes on from there.

    Attributes:
        candidate: the key of the expert that is being replaced, and its new weights [1, ...].
        health: if there is any. It is told of each expert that gets another version.
    """

    def __init__(
        self,
        store: ExpertStore,
        settings: RolloutSettings,
        folder: Path,
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._settings = settings
        self.folder = folder
        self._clock = clock
        self.candidate: tuple[int, ExpertParams] | None = None
        self.health: Health | None = None
        self._weights_digest: str | None = None
        self._steps = 0
        self._ticked = self._saved = clock()
        self._is_settled = True
        self.state = self._read()
        self._apply()
        if store.versions:
            names = ", ".join(map(store.name, sorted(store.versions)))
            log.warning("Serving these from %s in the checkpoint's place: %s", folder, names)
        if self.candidate:
            log.warning("Rollout of %s: %s", self.state.candidate, self.summary())

    def digest_weights(self) -> str:
        """The first call reads the whole checkpoint. It may be made beside the engine."""
        self._weights_digest = self._weights_digest or weights_digest(self._store.pieces.checkpoint)
        return self._weights_digest

    def _read(self) -> State:
        file = self.folder / STATE_FILE
        digest = _digest(self._store)
        if not file.exists():
            return State(model=digest)
        try:
            state = State(
                **read_versioned(file, "moe_jax_rollout_version", STATE_VERSION, "rollout")
            )
        except pydantic.ValidationError:
            raise InputError(f"{file} is damaged") from None
        is_old_int8 = state.model == old_digest(self._store)
        if state.model != digest and not is_old_int8:
            require(
                not self._needed(state),
                f"{file} has new experts of another model or --dtype. Start with those flags, "
                "or choose another `state` and roll the experts out again",
            )
            return State(model=digest)
        for name in self._needed(state):
            require(is_whole(self.folder / name), f"{self.folder / name} is missing or damaged")
        if is_old_int8:
            state = self._with_converted_files(state, digest)
        state.stage = min(state.stage, len(self._settings.stages) - 1)
        return self._on_these_weights(state) if self._needed(state) else state

    def _with_converted_files(self, state: State, digest: str) -> State:
        """The old files stay until the state is next saved, so a kill here loses nothing."""
        names = {n: converted_file(self._store, self.folder / n) for n in self._needed(state)}
        state.model = digest
        state.installed = {key: names[name] for key, name in state.installed.items()}
        state.experts = [(key, names.get(name, name)) for key, name in state.experts]
        return state

    def _on_these_weights(self, state: State) -> State:
        """Refuses to mix a state's experts into another checkpoint than they were tried with."""
        if state.weights is None:
            log.warning(
                "%s does not record its checkpoint, which is taken to be this one", self.folder
            )
            state.weights = self.digest_weights()
            self._patiently(lambda: self._save(state))
        if state.weights == self.digest_weights():
            return state
        running = dict(state.experts) if state.status == "running" else {}
        for key, name in (state.installed | running).items():
            require(
                is_in_checkpoint(self._store, key, self.folder / name),
                f"{self.folder} would replace {self._store.name(key)}, but it was rolled out onto "
                "other weights. Start with that checkpoint, or choose another `state`",
            )
        return State(model=state.model)  # The checkpoint now has all of the new experts itself.

    @staticmethod
    def _needed(state: State) -> set[str]:
        running = state.experts if state.status == "running" else []
        return {*state.installed.values(), *(name for _, name in running)}

    def _save(self, state: State) -> None:
        with replacing(self.folder / STATE_FILE) as file:
            file.write(state.model_dump_json().encode())
        self._saved = self._clock()

    def _apply(self) -> None:
        """Makes the model what the state says."""
        state = self.state
        store = self._store
        self.candidate = None
        wanted = {key: self.folder / name for key, name in state.files.items()}
        for key in wanted.keys() | store.versions.keys():
            if wanted.get(key) != store.versions.get(key):
                store.install(key, wanted.get(key))
                if self.health:
                    self.health.check_anew(key)
        if state.status == "running":
            key, name = state.experts[state.done]
            self.candidate = key, self._weights(key, name)

    def _weights(self, key: int, name: str) -> ExpertParams:
        return as_candidate(self._store, self._store.read_file(key, self.folder / name))

    def _patiently(self, action: Callable[[], None]) -> None:
        """A full or failing disk must not stop the server."""
        try:
            action()
        except (OSError, InputError) as error:
            log.error("Rollout: it will try again in %d s: %s", _SAVE_SECONDS, first_line(error))
            self._ticked = self._clock() + _SAVE_SECONDS

    def _settle(self) -> None:
        self._apply()
        self._save(self.state)
        self._is_settled = True
        for file in self.folder.iterdir():
            if EXPERT_FILE.fullmatch(file.name) and file.name not in self._needed(self.state):
                file.unlink()

    def _changed(self, **changes: object) -> State:
        return self.state.model_copy(update={"seconds": 0, "evidence": Evidence(), **changes})

    def _enter(self, state: State) -> None:
        self.state = state
        self._ticked = self._clock()
        self._is_settled = False
        self._patiently(self._settle)
        log.warning("Rollout: %s", self.summary())

    def _move(self, **changes: object) -> None:
        self._save(state := self._changed(**changes))
        self._enter(state)

    @property
    def is_busy(self) -> bool:
        return self.state.status == "running" or not self._is_settled

    @property
    def place(self) -> tuple[int, str, int] | None:
        """The key and the file of the expert that is being tried, and its stage."""
        if not self.candidate:
            return None
        return (*self.state.experts[self.state.done], self.state.stage)

    @property
    def share(self) -> float:
        """The fraction of requests that get the candidate."""
        return self._settings.stages[self.state.stage] if self.candidate else 0

    @property
    def alpha(self) -> float:
        alphas = np.linspace(1, self._settings.first_alpha, len(self._settings.stages))[::-1]
        return float(alphas[self.state.stage]) if self.candidate else 0

    def summary(self) -> str:
        state = self.state
        settings = self._settings
        if not self.candidate:
            what = f"{state.candidate} is {state.status}" if state.candidate else "none has begun"
            what += f": {state.cause}" if state.cause else ""
            return (
                what if self._is_settled else f"{what}; it waits for the disk, and the log says why"
            )
        return (
            f"{self._store.name(self.candidate[0])} ({state.done + 1} of {len(state.experts)}) "
            f"is on {self.share:.0%} of requests with α = {self.alpha:.2g}, "
            f"for {state.seconds:.0f} of {settings.stage_seconds:g} s and "
            f"{state.evidence.tokens:,} of {settings.min_tokens:,} tokens; "
            f"mean KL {state.evidence.mean_kl:.2g}"
        )

    def start(self, candidate: str, experts: list[tuple[int, str]]) -> None:
        self._move(
            status="running",
            cause="",
            candidate=candidate,
            experts=experts,
            done=0,
            stage=0,
            weights=self.digest_weights(),
        )
        model = self._store.loaded.model
        inputs = probe_inputs(model.config.d_model)
        for key, name in experts:
            outputs = outputs_of(self._weights(key, name), [0], inputs, model.moe.backend)
            if not is_finite(outputs) or not (outputs.any() or is_original(name)):
                self.stop(
                    "rolled back", f"{self._store.name(key)} gives zeros or non-finite values"
                )
                return

    def stop(self, status: str, cause: str = "") -> None:
        """Takes back all of the rollout, the experts that were already through included."""
        require(self.state.status == "running", "no rollout is running")
        self._enter(self._changed(status=status, cause=cause))  # Even if the disk is full.

    def trial(self, runner: Runner, batch: Batch) -> None:
        """For the engine, before each step."""
        self._steps += 1
        wants_more = self.state.evidence.tokens < _MOST_EVIDENCE * self._settings.min_tokens
        if self.candidate and wants_more and not self._steps % self._settings.trial_every:
            layer = self.candidate[0] // self._store.shape[1]
            self.state.evidence.add(runner, batch, layer)

    def observe(self, layers: list[Routing]) -> None:
        """Takes the routing of a real step."""
        if self.candidate:
            self.state.evidence.watch(layers[self.candidate[0] // self._store.shape[1]])

    def _judge(self) -> None:
        assert self.candidate
        state = self.state
        settings = self._settings
        key = self.candidate[0]
        # An expert that is out gets no tokens, so there is nothing to compare or to lose.
        is_out = self.health is not None and self.health.stays_out(key)
        is_over = (
            state.seconds >= settings.stage_seconds and state.evidence.tokens >= settings.min_tokens
        )
        if objection := state.evidence.objection(settings, is_over):
            self.stop("rolled back", f"with the new {self._store.name(key)}, {objection}")
        elif not (is_over or is_out):
            if self._clock() - self._saved >= _SAVE_SECONDS:
                self._save(state)
        elif state.stage + 1 < len(settings.stages) and not is_out:
            self._move(stage=state.stage + 1)
        elif state.done + 1 < len(state.experts):
            self._move(done=state.done + 1, stage=0)
        else:
            files = (state.installed | dict(state.experts)).items()
            self._move(status="finished", installed={k: f for k, f in files if not is_original(f)})

    def resume(self) -> None:
        """The time until now does not count towards a stage."""
        self._ticked = self._clock()

    def tick(self) -> None:
        now = self._clock()
        if self.is_busy and now >= self._ticked:
            self.state.seconds += now - self._ticked
            self._ticked = now
            self._patiently(self._judge if self._is_settled else self._settle)
