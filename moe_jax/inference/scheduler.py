"""Decides which sequences run in each step, and how many of their tokens.

Sequences belong to groups, such as tenants or requests, which share the engine evenly. A sequence
that is preempted keeps its pages until another needs them. It is then evicted, and its keys and
values are computed again when it next runs.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable

import numpy as np

from moe_jax.inference.block_manager import BlockManager
from moe_jax.inference.pool import pages_for
from moe_jax.inference.sequence import Sequence
from moe_jax.model.mixers import Runs

TURN_TOKENS = 256  # A sequence may generate this many before it is preempted for a smaller group.
# A sequence waits for another that is about to compute this many of its tokens.
_WORTH_WAITING = 16

Parts = dict[Sequence, slice]  # A step's sequences, and where in its batch their tokens are.


@dataclasses.dataclass
class _Running:
    row: int  # Of the page table.
    ticket: int  # Its place in the order of joining the queue.
    start_length: int  # When this turn began.
    prefilled: int  # How many tokens this turn had to prefill.


def _may_grow(sequence: Sequence) -> bool:
    longest = sequence.prompt_length + sequence.sampling.max_tokens
    return pages_for(longest) > pages_for(len(sequence.tokens))


class Scheduler:
    """Keeps the running and the waiting sequences, and moves them between the two.

    Args:
        blocks: the pages to run in.
        max_batch: how many sequences run at once.
        max_length: of one sequence, which must fit into those pages alone.
        chunk: the most tokens in a step.
        shared_chunk: how many of those may be prefill while other sequences decode.

    Attributes:
        running: in the order in which they are prefilled.
        preemptions: how many times a running sequence has had to give way.
    """

    def __init__(
        self,
        blocks: BlockManager,
        max_batch: int,
        max_length: int,
        chunk: int,
        shared_chunk: int,
    ) -> None:
        self.running: dict[Sequence, _Running] = {}
        self.preemptions = 0
        self._blocks = blocks
        self._max_batch = max_batch
        self._table_width = pages_for(max_length)
        # There are slots of recurrent state only for the sequences that run.
        self._evicts_at_once = blocks.slots is not None
        self._chunk = chunk
        self._shared_chunk = shared_chunk
        self._queues: dict[Hashable, collections.deque[Sequence]] = {}
        self._tickets: dict[Sequence, int] = {}  # Of the waiting sequences, the oldest first.
        self._next_ticket = itertools.count()

    @property
    def waiting(self) -> list[Sequence]:
        return list(self._tickets)

    def add(self, sequence: Sequence) -> None:
        self._tickets[sequence] = next(self._next_ticket)
        self._queues.setdefault(sequence.group, collections.deque()).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._blocks.free(sequence)
        self.running.pop(sequence, None)
        if sequence in self._tickets:
            self._leave_queue(sequence)

    def _leave_queue(self, sequence: Sequence) -> None:
        del self._tickets[sequence]
        queue = self._queues[sequence.group]
        queue.remove(sequence)
        if not queue:
            del self._queues[sequence.group]

    def _preempt(self, sequence: Sequence) -> None:
        """It goes behind the other groups, but ahead of the rest of its own."""
        del self.running[sequence]
        self.add(sequence)
        self._queues[sequence.group].rotate(1)
        self.preemptions += 1
        if self._evicts_at_once:
            self._evict(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self._blocks.free(sequence)
        sequence.rewind()

    def _group_sizes(self) -> collections.Counter[Hashable]:
        return collections.Counter(sequence.group for sequence in self.running)

    def _holders(self) -> list[Sequence]:
        """The waiting sequences that still have pages, those with the least to lose first."""
        holders = filter(self._blocks.pages_of, self._tickets)
        return sorted(holders, key=lambda sequence: sequence.cached)

    def _allocate(self, sequence: Sequence) -> bool:
        """Gives a running sequence its pages, evicting waiting ones. False if too few are left."""
        blocks = self._blocks
        while not blocks.can_allocate(sequence):
            holders = self._holders()
            if not holders:
                return False
            self._evict(holders[0])
        blocks.allocate(sequence)
        return True

    def _grow(self) -> None:
        """When pages run out, the newest sequence of the largest group gives up its own."""
        for sequence in list(filter(self._blocks.pages_missing, self.running)):
            while sequence in self.running and not self._allocate(sequence):
                sizes = self._group_sizes()
                ranks = {s: (sizes[s.group], state.ticket) for s, state in self.running.items()}
                self._preempt(max(ranks, key=ranks.__getitem__))

    def _must_be_preempted(self, sequence: Sequence, waiter: Sequence, lead: int) -> bool:
        """`lead` is how many more sequences its group has running than the waiter's has.

        With a lead of one, it gives way once it has had its turn, or if it came after the waiter.
        """
        state = self.running[sequence]
        turn = TURN_TOKENS
        lacks_pages = (
            self._blocks.pages_missing(waiter) + len(self.running) > self._blocks.available_pages
        )
        if lacks_pages or self._evicts_at_once or self._blocks.windows:
            turn = max(turn, state.prefilled)  # So prefilling again never takes most of the time.
        had_its_turn = len(sequence.tokens) >= state.start_length + turn
        overtook = state.ticket > self._tickets[waiter]
        return lead > 1 or (lead == 1 and (had_its_turn or overtook))

    def _has_room(self, waiter: Sequence, staying: list[Sequence]) -> bool:
        if len(staying) == self._max_batch:
            return False
        blocks = self._blocks
        if blocks.windows and not blocks.windows.fit([waiter], growing=staying):
            return False
        # A spare page for each other that may grow keeps it from being evicted again at once.
        needed = pages_for(len(waiter.tokens)) + sum(map(_may_grow, staying))
        if needed <= blocks.available_pages:
            return True
        ready = blocks.pages_ready_for(waiter)
        in_use = set(ready).union(*map(blocks.pages_of, staying))
        return len(in_use) + needed - len(ready) <= blocks.total_pages

    def _to_preempt_for(self, waiter: Sequence) -> list[Sequence] | None:
        """Those whose row or pages it needs and may take, or None if that would not be enough."""
        staying = sorted(self.running, key=lambda sequence: sequence.cached)
        sizes = self._group_sizes()
        victims = []
        while not self._has_room(waiter, staying):
            yielding = [
                sequence
                for sequence in staying
                if self._must_be_preempted(
                    sequence, waiter, sizes[sequence.group] - sizes[waiter.group]
                )
            ]
            if not yielding:
                return None
            victim = max(yielding, key=lambda sequence: sizes[sequence.group])
            victims.append(victim)
            staying.remove(victim)
            sizes[victim.group] -= 1
        return victims

    def _start(self, sequence: Sequence) -> None:
        row = min(set(range(self._max_batch)) - {state.row for state in self.running.values()})
        length = len(sequence.tokens)
        ticket = self._tickets[sequence]
        if not self._blocks.pages_of(sequence):
            self._blocks.share_prefix(sequence)
        self.running[sequence] = _Running(row, ticket, length, length - sequence.cached)
        self._leave_queue(sequence)
        has_pages = self._allocate(sequence)
        assert has_pages

    def _anyone_may_be_preempted(self, sizes: collections.Counter[Hashable]) -> bool:
        """A quick test that is true whenever `_must_be_preempted` is, for some pair."""
        fewest = min(sizes[group] for group in self._queues)
        oldest = next(iter(self._tickets.values()))
        return any(
            sizes[sequence.group] > fewest + 1
            or len(sequence.tokens) >= state.start_length + TURN_TOKENS
            or state.ticket > oldest
            for sequence, state in self.running.items()
            if sizes[sequence.group] > fewest
        )

    def _admit_one(self) -> bool:
        """The smallest group goes first. One whose next sequence has no room holds up no other."""
        if not self._queues:
            return False
        sizes = self._group_sizes()
        is_crowded = len(self.running) == self._max_batch
        if is_crowded and not self._anyone_may_be_preempted(sizes):  # Most steps of a busy server.
            return False
        firsts = [queue[0] for queue in self._queues.values()]
        for waiter in sorted(firsts, key=lambda s: (sizes[s.group], self._tickets[s])):
            victims = self._to_preempt_for(waiter)
            if victims is not None:
                for victim in victims:
                    self._preempt(victim)
                self._start(waiter)
                return True
        return False

    def schedule(self) -> Parts:
        """The next step: one token of each decoding sequence, then as much prefill as fits."""
        self._grow()
        while self._admit_one():
            pass
        prefilling = [sequence for sequence in self.running if sequence.is_prefilling]
        decoding = [sequence for sequence in self.running if not sequence.is_prefilling]
        budget = min(self._chunk, len(decoding) + self._shared_chunk) if decoding else self._chunk
        parts = {sequence: slice(place, place + 1) for place, sequence in enumerate(decoding)}
        used = len(parts)
        for sequence in prefilling:
            if used == budget:
                break
            self._blocks.reuse_prefix(sequence)
            others = filter(parts.__contains__, prefilling)
            if not any(self._blocks.would_repeat(sequence, s, _WORTH_WAITING) for s in others):
                count = min(self._blocks.plan_prefill(sequence), budget - used)
                parts[sequence] = slice(used, used + count)
                used += count
        if prefilling:
            # The groups take turns at prefill, so the one just served moves to the back.
            served = prefilling[0].group
            self.running = dict(sorted(self.running.items(), key=lambda i: i[0].group == served))
        for sequence, part in parts.items():
            self._blocks.prepare(sequence, part.stop - part.start)
        return parts

    def page_table(self) -> np.ndarray:
        """[rows, pages] each running sequence's pages in order, then -1."""
        table = np.full((self._max_batch, self._table_width), -1, np.int32)
        for sequence, state in self.running.items():
            pages = self._blocks.pages_of(sequence)
            table[state.row, : len(pages)] = pages
        return table

    def window_table(self) -> np.ndarray | None:
        """Likewise, for any layers with a window."""
        if not self._blocks.windows:
            return None
        table = np.full((self._max_batch, self._table_width), -1, np.int32)
        for sequence, state in self.running.items():
            held = self._blocks.windows.held_by(sequence)
            table[state.row, list(held)] = list(held.values())
        return table

    def runs(self, parts: Parts, size: int) -> Runs | None:
        """For any recurrent states, in a step that is padded to `size` tokens."""
        if not self._blocks.slots:
            return None
        runs = np.tile(np.array([0, 0, -1, -1], np.int32), (min(size, self._max_batch), 1))
        for run, (sequence, part) in zip(runs, parts.items(), strict=False):
            run[:] = part.start, part.stop, *self._blocks.slots.of(sequence)
        return Runs(*runs.T.copy())
