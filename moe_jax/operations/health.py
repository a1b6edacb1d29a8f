"""Finds experts that have broken, keeps them out of answers, and brings them back."""

import collections
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from moe_jax.errors import InputError, first_line
from moe_jax.offload.store import ExpertStore, mean_cosines
from moe_jax.operations.settings import HealthSettings

log = logging.getLogger(__name__)

CAUSES = ("non_finite", "drift", "probe")
MAX_NEIGHBOURS = 2
_PROBES = 4
_MARKS = 8
_TOLERANCE = 1e-3
_BASELINE_RATE = 0.02
_LONGEST_RETRY = 600
_PROBING_SHARE = 0.01


def probe_inputs(d_model: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_PROBES, d_model), np.float32)


def is_finite(outputs: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.linalg.norm(outputs) < np.inf)


@dataclasses.dataclass
class _Breaker:
    retry_at: float
    wait: float
    was_reloaded: bool = False


class Health:
    """Watches each expert's outputs, and takes a damaged one out of service.

    It starts by recording what every expert gives for fixed inputs.

    Attributes:
        open: by key, the breakers that are open.
        zero: the keys of experts that give only zeros as stored. That is part of the model.
        neighbours: by key, the experts of its layer whose outputs are like its own, best first.
        trips: how many breakers have opened, by cause.
    """

    def __init__(
        self, store: ExpertStore, settings: HealthSettings, clock: Callable[[], float]
    ) -> None:
        self._store = store
        self._settings = settings
        self._clock = clock
        layers, count = store.shape
        d_model = store.loaded.model.config.d_model
        self._inputs = probe_inputs(d_model)
        self._projection = np.random.default_rng(1).standard_normal((d_model, _MARKS))
        self._recorded: dict[tuple[int, Path | None], np.ndarray] = {}
        self._baseline = np.full(layers * count, np.nan)  # Of the norm's log.
        self._strikes = np.zeros(layers * count, int)
        self.open: dict[int, _Breaker] = {}
        self.zero: set[int] = set()
        self.trips = collections.Counter(dict.fromkeys(CAUSES, 0))
        self.reloads = 0
        self.neighbours: dict[int, list[tuple[int, float]]] = {}
        self._turn = 0
        self._probe_at = clock()
        for first in range(0, layers * count, count):
            outputs = np.stack([store.outputs(first + e, self._inputs) for e in range(count)])
            for expert, output in enumerate(outputs):
                if not self._passes(first + expert, output):
                    self._trip(first + expert, "probe")
            self._find_neighbours(first, outputs)
        if self.zero:
            names = ", ".join(store.name(key) for key in sorted(self.zero)[:10])
            log.warning("%d experts give only zeros, and are served so: %s", len(self.zero), names)

    def _find_neighbours(self, first: int, outputs: np.ndarray) -> None:
        similarity = mean_cosines(outputs)
        np.fill_diagonal(similarity, 0)
        for expert, row in enumerate(similarity):
            alike = np.flatnonzero(row > self._settings.blend_similarity)
            if len(alike):
                self.neighbours[first + expert] = [
                    (e, row[e]) for e in alike[np.argsort(-row[alike])]
                ]

    def _passes(self, key: int, outputs: np.ndarray | None = None) -> bool:
        """The first finite outputs of an expert's version are those that it must go on giving."""
        outputs = self._store.outputs(key, self._inputs) if outputs is None else outputs
        if not is_finite(outputs):
            return False
        checksums = outputs @ self._projection
        recorded = self._recorded.setdefault((key, self._store.versions.get(key)), checksums)
        if recorded.any():
            self.zero.discard(key)
        else:
            self.zero.add(key)
        return bool(np.linalg.norm(checksums - recorded) <= _TOLERANCE * np.linalg.norm(recorded))

    def _trip(self, key: int, cause: str) -> None:
        if key not in self.open and not self._store.is_unreadable(key):
            log.warning("The breaker of %s has opened: %s", self._store.name(key), cause)
            self.open[key] = _Breaker(self._clock(), self._settings.retry_seconds)
            self.trips[cause] += 1

    def check(self, key: int, cause: str = "probe") -> None:
        self._strikes[key] = 0
        if not self._passes(key):
            self._trip(key, cause)

    def check_anew(self, key: int) -> None:
        """For an expert that has just got another version."""
        self.open.pop(key, None)
        self.check(key)

    def stays_out(self, key: int) -> bool:
        return key in self.open and self.open[key].was_reloaded

    def observe(self, keys: np.ndarray, norms: np.ndarray) -> None:
        """Takes the output norms of one batch's assignments."""
        with np.errstate(all="ignore"):
            totals = np.bincount(keys, np.log(norms))
            counts = np.bincount(keys)
            used = np.flatnonzero(counts)
            means = totals[used] / counts[used]
            drift = means - self._baseline[used]
        usual = (drift >= np.log(self._settings.low)) & (drift <= np.log(self._settings.high))
        self._baseline[used[usual]] += _BASELINE_RATE * drift[usual]
        if self.zero:
            usual |= np.isin(used, list(self.zero)) & (means == -np.inf)
        self._strikes[used] = np.where(usual, 0, self._strikes[used] + 1)
        for key in set(keys[~np.isfinite(norms)].tolist()):
            self._trip(key, "non_finite")
        # An expert has no baseline at first, so its first batches lead here too.
        doubted = self._strikes[used] >= self._settings.batches
        for key, mean in zip(used[doubted].tolist(), means[doubted], strict=True):
            self.check(key, "drift")
            if key not in self.open and np.isfinite(mean):
                self._baseline[key] = mean

    def _recover(self, key: int, breaker: _Breaker) -> None:
        name = self._store.name(key)
        why = "its weights on disk fail the probe too"
        self.reloads += 1
        try:
            self._store.reload(key)
            if self._passes(key):
                log.warning("The breaker of %s has closed: it was read again from disk", name)
                del self.open[key]
                self._strikes[key] = 0
                return
        except (InputError, OSError) as error:
            why = first_line(error)
        log.error("%s stays out, for %.0f s at least: %s", name.capitalize(), breaker.wait, why)
        breaker.retry_at = self._clock() + breaker.wait
        breaker.was_reloaded = True
        breaker.wait = min(2 * breaker.wait, _LONGEST_RETRY)

    def tick(self) -> None:
        """Tries to mend one expert, and probes the next resident one, if either is due."""
        now = self._clock()
        due = next((key for key, breaker in self.open.items() if breaker.retry_at <= now), None)
        if due is not None:
            self._recover(due, self.open[due])
        elif now >= self._probe_at:
            for _ in self._baseline:
                self._turn = (self._turn + 1) % len(self._baseline)
                if self._turn not in self.open and self._store.is_resident(self._turn):
                    self.check(self._turn)
                    break
            spent = self._clock() - now  # Large experts are probed less often.
            self._probe_at = now + max(self._settings.probe_seconds, spent / _PROBING_SHARE)
