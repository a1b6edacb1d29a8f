"""The slots of recurrent states. Each step reads a sequence's slot and writes a new one.

So a *snapshot* for the prefix cache costs no copy: it is a slot that is kept after its step.
"""

from moe_jax.inference.pool import Pool
from moe_jax.inference.prefix_cache import Chain, Content
from moe_jax.inference.sequence import Sequence
from moe_jax.model.mixers import PAGE_SIZE

# A chat's next turn repeats a prompt but for its last few tokens, which only open the answer.
_CHANGING_TOKENS = 8


def _last_page(chain: Chain, length: int) -> Content:
    return chain.content(length // PAGE_SIZE - 1, length)


class RecurrentSlots:
    """It needs two slots for each running sequence. The others hold snapshots."""

    def __init__(self, slots: int) -> None:
        self.pool = Pool(slots)
        self._sources: dict[Sequence, int] = {}
        self._targets: dict[Sequence, int] = {}
        self._stops: dict[Sequence, int] = {}
        # A snapshot that fell out by the way, which the sequence's next one replaces.
        self._passing: dict[Sequence, Content] = {}

    def of(self, sequence: Sequence) -> tuple[int, int]:
        """The slots that its step reads and writes."""
        return self._sources.get(sequence, -1), self._targets[sequence]

    def can_resume(self, chain: Chain, length: int) -> bool:
        return self.pool.find(_last_page(chain, length)) is not None

    def _move_to(self, sequence: Sequence, slot: int) -> None:
        if sequence in self._sources:
            self.pool.release(self._sources[sequence])
        self._sources[sequence] = slot

    def resume(self, sequence: Sequence, chain: Chain) -> None:
        """For a sequence that has just skipped ahead."""
        slot = self.pool.find(_last_page(chain, sequence.cached))
        assert slot is not None
        self._move_to(sequence, self.pool.hold(slot))

    def choose_stop(self, sequence: Sequence, shared: int) -> int:
        """Where its prefill should next end a step, for a snapshot that others may want: after the
        `shared` tokens that an earlier sequence had too, or near its own end."""
        length = len(sequence.tokens)
        near_end = (length - _CHANGING_TOKENS) // PAGE_SIZE * PAGE_SIZE
        stops = (stop for stop in (shared, near_end) if stop > sequence.cached)
        self._stops[sequence] = min(stops, default=length)
        return self._stops[sequence]

    def prepare(self, sequence: Sequence, count: int) -> None:
        if sequence not in self._targets:
            self._targets[sequence] = self.pool.take()

    def advance(self, sequence: Sequence, chain: Chain | None, count: int) -> None:
        """After a step, which `sequence.cached` already counts."""
        self._move_to(sequence, self._targets.pop(sequence))
        if not chain or sequence.cached % PAGE_SIZE:
            return
        passing = self._passing.pop(sequence, None)
        if passing and (slot := self.pool.find(passing)) is not None:
            self.pool.forget(slot)
        content = _last_page(chain, sequence.cached)
        if self.pool.find(content) is None:
            self.pool.cached.add(self._sources[sequence], content)
            if sequence.cached != self._stops.get(sequence):
                self._passing[sequence] = content

    def free(self, sequence: Sequence) -> None:
        self._stops.pop(sequence, None)
        self._passing.pop(sequence, None)
        for slots in (self._sources, self._targets):
            if sequence in slots:
                self.pool.release(slots.pop(sequence))
