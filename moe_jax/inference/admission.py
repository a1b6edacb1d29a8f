"""Which sequences have a row of the batch and pages of the KV cache, and which wait."""

import collections
import heapq
from collections.abc import Hashable

import numpy as np

from moe_jax.inference.sequence import Sequence
from moe_jax.model.cache import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Admission:
    """A sequence runs once its longest possible length has room. The group with the fewest running
    goes first, and takes the room of a group that has at least two more.

    Attributes:
        rows: of the running sequences, in the order in which their prompts are read.
        table: [rows, pages] each row's pages in order, then -1.
    """

    def __init__(self, max_batch: int, pages: int, max_length: int) -> None:
        self._pages, self._max_length = pages, max_length
        self._queues: dict[Hashable, collections.deque[Sequence]] = {}
        self.rows: dict[Sequence, int] = {}
        self.table = np.full((max_batch, pages_for(max_length)), -1, np.int32)
        # A heap, so that the lowest pages are used again before fresh memory is touched.
        self._free_pages = list(range(pages))

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for queue in list(self._queues.values()) for sequence in list(queue)]

    @property
    def pages_in_use(self) -> int:
        return self._pages - len(self._free_pages)

    def longest(self, sequence: Sequence) -> int:
        return min(self._max_length, sequence.prompt_length + sequence.sampling.max_tokens)

    def _queue(self, group: Hashable) -> collections.deque[Sequence]:
        return self._queues.setdefault(group, collections.deque())

    def add(self, sequence: Sequence) -> None:
        self._queue(sequence.group).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.rows:
            pages = self.table[self.rows.pop(sequence)]
            for page in pages[pages >= 0].tolist():
                heapq.heappush(self._free_pages, page)
            pages[:] = -1
        elif sequence in self._queues.get(sequence.group, ()):
            queue = self._queues.pop(sequence.group)
            queue.remove(sequence)
            if queue:  # Now behind the other groups.
                self._queues[sequence.group] = queue

    def _has_room(self, sequence: Sequence) -> bool:
        promised = sum(pages_for(self.longest(s)) for s in (*self.rows, sequence))
        return len(self.rows) < len(self.table) and promised <= self._pages

    def admit(self) -> None:
        while self._queues:
            running = collections.Counter(sequence.group for sequence in self.rows)
            first = self._queues[min(self._queues, key=running.__getitem__)][0]
            if self._has_room(first):
                self.remove(first)
                self.rows[first] = min(set(range(len(self.table))) - set(self.rows.values()))
                continue
            ((busiest, count),) = running.most_common(1)
            if count < running[first.group] + 2:
                return
            paused = min((s for s in self.rows if s.group == busiest), key=lambda s: s.cached)
            self.remove(paused)
            paused.rewind()
            self._queue(busiest).appendleft(paused)

    def grow(self, sequence: Sequence, end: int) -> None:
        """Gives a running sequence the pages for its tokens up to `end`."""
        for index in range(pages_for(sequence.cached), pages_for(end)):
            self.table[self.rows[sequence], index] = heapq.heappop(self._free_pages)

    def pass_turn(self, group: Hashable) -> None:
        """Lets the other groups' prompts be read before this one's go on."""
        self.rows = dict(sorted(self.rows.items(), key=lambda item: item[0].group == group))
