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

    def _to_pause_for(self, waiter: Sequence) -> list[Sequence] | None:
        """Those whose room it needs and may take, or None if that would not be enough."""
        running, paused = sorted(self.rows, key=lambda sequence: sequence.cached), []
        counts = collections.Counter(sequence.group for sequence in running)
        while len(running) == len(self.table) or self._pages < sum(
            pages_for(self.longest(sequence)) for sequence in (*running, waiter)
        ):
            ((busiest, count),) = counts.most_common(1)
            if count < counts[waiter.group] + 2:
                return None
            paused.append(next(sequence for sequence in running if sequence.group == busiest))
            running.remove(paused[-1])
            counts[busiest] -= 1
        return paused

    def admit(self) -> None:
        while self._queues:
            counts = collections.Counter(sequence.group for sequence in self.rows)
            first = self._queues[min(self._queues, key=counts.__getitem__)][0]
            paused = self._to_pause_for(first)
            if paused is None:
                return
            for sequence in paused:
                self.remove(sequence)
                sequence.rewind()
                self._queue(sequence.group).appendleft(sequence)
            self.remove(first)
            self.rows[first] = min(set(range(len(self.table))) - set(self.rows.values()))

    def grow(self, sequence: Sequence, end: int) -> None:
        """Gives a running sequence the pages for its tokens up to `end`."""
        for index in range(pages_for(sequence.cached), pages_for(end)):
            self.table[self.rows[sequence], index] = heapq.heappop(self._free_pages)

    def pass_turn(self, group: Hashable) -> None:
        """Lets the other groups' prompts be read before this one's go on."""
        self.rows = dict(sorted(self.rows.items(), key=lambda item: item[0].group == group))
