"""Keeps some of a model's experts in memory, and reads the others when they are needed."""

import dataclasses
import functools
import threading
import time
import weakref
from typing import Any

import numpy as np

from moe_jax.errors import RunError, first_line
from moe_jax.experts import ExpertParams
from moe_jax.experts.apply import choose_backend
from moe_jax.experts.provider import FAILED, LOADING, READY, Provider
from moe_jax.inference.disk import Disk, Job
from moe_jax.inference.pools import DevicePool, HostPool, Layout
from moe_jax.inference.residency import Residency, assign_tiers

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


class ExpertCache:
    """Use it under its `lock`. A layer's experts are valid until it is asked for another's.

    Args:
        layouts: by key, how each expert is read.
        like: arrays [0, ...] of a layer's experts.
        slots: how many experts the pool holds.
        load: [L, E] from a usage profile, or zeros. The pool starts with the most used.
        backend: of the experts.
        guesses: how many of the next layer's experts to prefetch for a token, as a multiple of k.
    """

    def __init__(
        self, layouts: list[Layout], like: ExpertParams, slots: int, load: np.ndarray,
        backend: str = "auto", guesses: float = 1.0,
    ) -> None:  # fmt: skip
        self._layouts, self._num_experts, self.guesses = layouts, load.shape[1], guesses
        kind = HostPool if choose_backend(backend, np.float32) == "cpu" else DevicePool
        self._pool = kind(slots, max(layout.room for layout in layouts), like, load.shape[1])
        self._disk = Disk([span for layout in layouts for span in layout.spans])
        weakref.finalize(self, self._disk.close).atexit = False
        self.lock, self._counting = threading.Lock(), threading.Lock()
        self._residency, self.counts = Residency(assign_tiers(load, slots)), Counts()
        self._prefetches: dict[Job, int] = {}
        self._arrivals, self._awaited = np.zeros(slots), (0.0, np.zeros(0, int))
        self.last_error = ""

        start = np.flatnonzero(self._residency.slot >= 0)
        for first in range(0, len(start), _WARM_BATCH):
            keys = start[first : first + _WARM_BATCH]
            self._disk.add(self._jobs(keys), urgent=True)
            self._wait_for(self._residency.slot[keys])
            self._pool.provide(self._residency.slot[keys[:1]])
        if self.last_error:
            raise RunError(self.last_error)
        self.counts = Counts()

    def _wait_for(self, slots: Any) -> None:
        while (self._pool.states[slots] == LOADING).any():
            time.sleep(1e-4)

    def _finished(self, slot: int, job: Job, error: Exception | None) -> None:
        self._arrivals[slot] = now = time.perf_counter()
        with self._counting:
            self.counts.wait_seconds += job.begun - job.made
            self.counts.busy_seconds += now - job.begun
            self.counts.bytes_read += 0 if error else sum(span.room for span in job.spans)
            self.counts.failed_reads += error is not None
        if error:
            self.last_error = f"cannot read an expert: {first_line(error)}"
        self._pool.states[slot] = FAILED if error else READY

    def _jobs(self, keys: np.ndarray) -> list[Job]:
        jobs = []
        for key, slot in zip(keys.tolist(), self._residency.slot[keys].tolist(), strict=True):
            layout, self._pool.states[slot] = self._layouts[key], LOADING
            finished = functools.partial(self._finished, slot)
            jobs.append(Job(layout.spans, self._pool.target(slot, layout), finished))
        return jobs

    def _settle_prefetches(self, needed: np.ndarray) -> list[Job]:
        """Of those that have not begun, drops the wrong guesses and returns the right ones."""
        right, wanted = [], set(needed.tolist())
        for job in self._disk.take_back():
            key = self._prefetches[job]
            if key in wanted:
                right.append(job)
            else:
                self._pool.states[self._residency.slot[key]] = FAILED
                self._residency.give_up(key)
        self._prefetches.clear()
        return right

    def _most_wanted_first(self, layer: int, experts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = np.bincount(experts[experts >= 0], minlength=self._num_experts)
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return layer * self._num_experts + order, counts[order]

    def provide(self, layer: int, experts: np.ndarray) -> tuple[Provider, np.ndarray]:
        """The experts [T, K] of MoE layer number `layer`, and their numbers in that provider."""
        residency, states, now = self._residency, self._pool.states, time.perf_counter()
        asked, awaited = self._awaited
        self.counts.stall_seconds += self._arrivals[awaited].max(initial=asked) - asked
        if layer == 0:
            residency.next_step()
        keys, counts = self._most_wanted_first(layer, experts)
        # A long prompt counts as a few dozen tokens, so that it does not outweigh all the past.
        residency.note_use(keys, counts / max(1, counts.sum() / (32 * experts.shape[1])))
        jobs = self._settle_prefetches(keys)

        slots = residency.slot[keys]
        retried = keys[(slots >= 0) & (states[slots] == FAILED)]
        jobs += self._jobs(retried)
        self._disk.add(jobs, urgent=True)
        while True:
            self._disk.add(self._jobs(residency.admit(keys, states == LOADING)), urgent=True)
            if (residency.slot[keys] >= 0).all():
                break
            time.sleep(1e-4)  # Wrong guesses that are being read hold the last slots.

        late = states[residency.slot[keys]] == LOADING
        keys = keys[np.argsort(late, kind="stable")]
        self._awaited = now, residency.slot[keys]
        self.counts.uses += len(keys)
        self.counts.hits += len(keys) - int(late.sum())
        provider, numbers = self._pool.provide(residency.slot[keys])
        renumbered = np.full(self._num_experts + 1, -1, np.int32)
        renumbered[keys - layer * self._num_experts] = numbers
        return provider, renumbered[experts]

    def prefetch(self, layer: int, guesses: np.ndarray) -> None:
        """Reads a coming layer's likely experts [T, G], best first, while the disk is idle."""
        ranked = guesses.T[guesses.T >= 0]
        keys = layer * self._num_experts + ranked[np.sort(np.unique(ranked, return_index=True)[1])]
        kept = self._pool.states == LOADING
        kept[self._awaited[1]] = True
        keys = self._residency.admit(keys, kept)
        jobs = self._jobs(keys)
        self._prefetches |= dict(zip(jobs, keys.tolist(), strict=True))
        self._disk.add(jobs, urgent=False)
