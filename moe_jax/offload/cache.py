"""Keeps some of a model's experts in memory, and reads the others when they are needed."""

import contextlib
import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import Iterator

import numpy as np
from jax.sharding import Mesh

from moe_jax.checkpoints.sources import Stored
from moe_jax.errors import RunError, first_line
from moe_jax.experts import ExpertParams
from moe_jax.experts.apply import expert_backend
from moe_jax.experts.provider import Provider
from moe_jax.kernels.cpu import FAILED, LOADING, READY
from moe_jax.offload.direct import reads_directly
from moe_jax.offload.disk import Disk, Job
from moe_jax.offload.expert_files import ExpertFiles
from moe_jax.offload.pools import DevicePool, HostPool, Layout
from moe_jax.offload.prefetch import Lookahead, Predictor, Step, best_first
from moe_jax.offload.residency import Residency, assign_tiers
from moe_jax.parallel.mesh import devices_of

_WARM_BATCH = 16


@dataclasses.dataclass
class Counts:
    """Totals since the start. A *use* is one expert that one layer needs in one step."""

    uses: int = 0
    hits: int = 0  # Uses of an expert that was in memory, whole.
    bytes_read: int = 0
    failed_reads: int = 0
    stall_seconds: float = 0  # From a layer's asking until its last expert had arrived.
    wait_seconds: float = 0  # Of reads, for a thread.
    busy_seconds: float = 0  # Of reads themselves.


def _is_in_place(like: ExpertParams, backend: str, mesh: Mesh | None) -> bool:
    may_be = mesh is None and backend in ("auto", "cpu")
    return may_be and expert_backend(backend, like.form, np.float32) == "cpu"


def slot_bytes(files: ExpertFiles, backend: str, mesh: Mesh | None) -> int:
    """What an `ExpertCache` needs for each expert that it holds."""
    like = files.likes[0]
    room = max(Layout.of(places, like).room for places in files.places)
    is_in_place = _is_in_place(like, backend, mesh)
    return room if is_in_place else max(room, DevicePool.slot_bytes(files.likes))


class ExpertCache:
    """Use it within a `step`. A layer's experts are valid until it is asked for another's.

    Args:
        files: where the experts are.
        likes: arrays [0, ...] of each MoE layer's experts.
        slots: how many experts the pool holds.
        load: [L, E] from a usage profile, or zeros. The pool starts with the most used.
        backend: that will run them.
        mesh: over which the pool is spread, if any.

    Attributes:
        predictor: what to prefetch by, if anything.
        barred: [L, E] the experts that no token gets for now.
        unreadable: the keys whose last read failed.
        holds_all: whether it has room for every expert.
    """

    def __init__(
        self,
        files: ExpertFiles,
        likes: list[ExpertParams],
        slots: int,
        load: np.ndarray,
        backend: str,
        mesh: Mesh | None = None,
    ) -> None:
        self.files = files
        self._num_experts = load.shape[1]
        self._likes = likes
        self._layouts = layouts = [
            Layout.of(places, likes[key // self._num_experts])
            for key, places in enumerate(files.places)
        ]
        self.holds_all = slots >= load.size
        self.predictor: Predictor | None = Lookahead()
        self.barred = np.zeros(load.shape, bool)
        self.unreadable = set[int]()
        self._disk = Disk([span for layout in layouts for span in layout.spans])
        weakref.finalize(self, self._disk.close).atexit = False
        self._pool: HostPool | DevicePool
        if _is_in_place(likes[0], backend, mesh):
            room = max(layout.room for layout in layouts)
            self._pool = HostPool(slots, room, self._num_experts)
        else:
            direct = reads_directly(self._disk, layouts[0].spans, devices_of(mesh)[0])
            self._pool = DevicePool(slots, likes, mesh, direct)
        self._stepping = threading.Lock()
        self._counting = threading.Lock()
        self._residency = Residency(assign_tiers(load, slots))
        self.counts = Counts()
        self._prefetches: dict[Job, int] = {}
        self._arrivals = np.zeros(slots)  # When each slot's last read ended.
        # When the latest layer asked for its experts, which are in `_awaited`.
        self._asked_at = 0.0
        self._awaited = np.zeros(0, int)
        self.last_error = ""
        self._last_tokens: np.ndarray | None = None

        start = np.flatnonzero(self._residency.slot >= 0)
        for first in range(0, len(start), _WARM_BATCH):
            keys = start[first : first + _WARM_BATCH]
            self._disk.add(self._jobs(keys), urgent=True)
            self._wait_for(self._residency.slot[keys])
            self._pool.provide(
                self._residency.slot[keys[:0]], likes[0]
            )  # It takes in what has come.
        if self.last_error:
            raise RunError(self.last_error)
        self.counts = Counts()

    def _wait_for(self, slots: np.ndarray | list[int]) -> None:
        while (self._pool.states[slots] == LOADING).any():
            time.sleep(1e-4)

    def _finished(self, key: int, slot: int, job: Job, error: Exception | None) -> None:
        self._arrivals[slot] = now = time.perf_counter()
        with self._counting:
            self.counts.wait_seconds += job.begun - job.made
            self.counts.busy_seconds += now - job.begun
            self.counts.bytes_read += 0 if error else sum(span.room for span in job.spans)
            self.counts.failed_reads += error is not None
        if error:
            self.last_error = f"cannot read an expert: {first_line(error)}"
            self.unreadable.add(key)
        else:
            self.unreadable.discard(key)
        self._pool.states[slot] = FAILED if error else READY

    def _jobs(self, keys: np.ndarray) -> list[Job]:
        jobs = []
        for key, slot in zip(keys.tolist(), self._residency.slot[keys].tolist(), strict=True):
            layout = self._layouts[key]
            self._pool.states[slot] = LOADING
            finished = functools.partial(self._finished, key, slot)
            jobs.append(Job(layout.spans, self._pool.target(slot, layout), finished))
        return jobs

    def _settle_prefetches(self, needed: np.ndarray) -> list[Job]:
        """Of those that have not begun, drops the wrong guesses and returns the right ones."""
        right = []
        wanted = set(needed.tolist())
        for job in self._disk.take_back():
            key = self._prefetches[job]
            if key in wanted:
                right.append(job)
            else:
                self._pool.cancel(self._residency.slot[key])
                self._residency.give_up(key)
        self._prefetches.clear()
        return right

    def _fetch(self, keys: np.ndarray) -> np.ndarray:
        """Gives all keys a slot and starts their reads. Returns whether each is still loading."""
        residency = self._residency
        states = self._pool.states
        jobs = self._settle_prefetches(keys)
        slots = residency.slot[keys]
        jobs += self._jobs(keys[(slots >= 0) & (states[slots] == FAILED)])
        while True:
            self._disk.add(jobs + self._jobs(residency.admit(keys, states == LOADING)), urgent=True)
            slots = residency.slot[keys]
            jobs = []
            if slots.min(initial=0) >= 0:
                return states[slots] == LOADING
            time.sleep(1e-4)  # Wrong guesses that are being read hold the last slots.

    def _count_stall(self) -> None:
        last_arrival = self._arrivals[self._awaited].max(initial=self._asked_at)
        self.counts.stall_seconds += last_arrival - self._asked_at
        self._awaited = np.zeros(0, int)

    @contextlib.contextmanager
    def step(self, batch: Step) -> Iterator[None]:
        """One pass through the model, which asks for each MoE layer's experts in turn."""
        with self._stepping:
            # A rollout's trial runs a batch more than once, and its repeats would all be hits.
            self._is_repeat = batch.tokens is self._last_tokens
            self._last_tokens = batch.tokens
            if not self._is_repeat:
                self._residency.next_step()
            self._wanted = batch.top_k  # 0 for padding.
            self._chosen: list[np.ndarray] = []
            if self.predictor:
                self.predictor.begin(batch)
            self.prefetch(0, None)
            yield
            self._count_stall()
            if self.predictor:
                self.predictor.end(self._chosen)

    def provide(self, layer: int, experts: np.ndarray) -> tuple[Provider, np.ndarray]:
        """A provider of those experts [T, K] of an MoE layer, and each expert's slot [E, 1]."""
        now = time.perf_counter()
        first = layer * self._num_experts
        self._count_stall()
        self._chosen.append(experts)
        counts = np.bincount(experts.ravel() + 1)[1:]
        wanted = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        late = self._fetch(first + wanted)
        if not self._is_repeat:
            # A long prompt counts as a few dozen tokens, so that it does not outweigh all the past.
            scale = max(1, counts.sum() / (32 * experts.shape[1]))
            self._residency.note_use(first + wanted, counts[wanted] / scale)
            self.counts.uses += len(wanted)
            self.counts.hits += len(wanted) - int(np.count_nonzero(late))

        wanted = wanted[np.argsort(late, kind="stable")]
        slots = self._residency.slot[first + wanted]
        self._asked_at = now
        self._awaited = slots
        places = np.full(self._num_experts, -1, np.int32)
        provider, places[wanted] = self._pool.provide(slots, self._likes[layer])
        return provider, places[:, None]

    def prefetch(self, layer: int, ahead: np.ndarray | None) -> None:
        """Reads a coming layer's likely experts while the disk is idle."""
        if layer == len(self.barred) or not self.predictor:
            return
        scores = self.predictor.scores(layer, ahead)
        if scores is None:
            return
        guesses = best_first(np.where(self.barred[layer], -np.inf, scores), self._wanted)
        kept = self._pool.states == LOADING
        kept[self._awaited] = True
        keys = self._residency.admit(layer * self._num_experts + guesses, kept)
        jobs = self._jobs(keys)
        self._prefetches |= dict(zip(jobs, keys.tolist(), strict=True))
        self._disk.add(jobs, urgent=False)

    # Between steps. None of these counts as a use.

    def has(self, key: int) -> bool:
        slot = self._residency.slot[key]
        return bool(slot >= 0 and self._pool.states[slot] == READY)

    def borrow(self, layer: int, experts: np.ndarray) -> tuple[Provider, np.ndarray]:
        """A provider of those distinct experts, and their numbers in it."""
        keys = layer * self._num_experts + experts
        self._fetch(keys)
        self._wait_for(self._residency.slot[keys])
        return self._pool.provide(self._residency.slot[keys], self._likes[layer])

    def move(self, key: int, places: tuple[Stored, ...]) -> None:
        """Has an expert read anew at its next use, from what those places on disk now hold."""
        layout = Layout.of(places, self._layouts[key].like)
        self._settle_prefetches(np.zeros(0, int))
        slot = self._residency.slot[key]
        self._wait_for([slot] if slot >= 0 else [])
        self._disk.renew(layout.spans)
        self._layouts[key] = layout
        if slot >= 0:
            self._pool.states[slot] = FAILED

    def overwrite(self, key: int, matrices: ExpertParams) -> None:
        self.borrow(key // self._num_experts, np.array([key % self._num_experts]))
        self._pool.overwrite(self._residency.slot[key], self._layouts[key], matrices)
