"""The pages of layers that have a sliding window. A sequence holds only those within its window.

They are handed out a step at a time. That cannot fail, since sequences run only while what they
may need adds up to no more than there is.
"""

from collections.abc import Iterable

from moe_jax.inference.pool import Pool, pages_for
from moe_jax.inference.prefix_cache import Chain
from moe_jax.inference.sequence import Sequence
from moe_jax.model.mixers import PAGE_SIZE


def pages_in_step(window: int, tokens: int) -> int:
    """The most pages that a step of so many of one sequence's tokens reads or writes."""
    return pages_for(window - 1 + tokens) + 1


class WindowPages:
    """Args:
    pages: how many there are.
    window: the longest of any layer.
    chunk: the most tokens that one sequence may have in a step.
    """

    def __init__(self, pages: int, window: int, chunk: int) -> None:
        self.pool = Pool(pages)
        self.chunk = chunk
        self._window = window
        self._held: dict[Sequence, dict[int, int]] = {}  # By their place in the sequence.

    def _need(self, sequence: Sequence, ahead: int) -> int:
        longest = sequence.prompt_length + sequence.sampling.max_tokens
        length = max(len(sequence.tokens), min(len(sequence.tokens) + ahead, longest))
        step = min(self.chunk, len(sequence.tokens) - sequence.cached)
        return min(pages_for(length), pages_in_step(self._window, step))

    def fit(self, sequences: Iterable[Sequence], growing: Iterable[Sequence] = ()) -> bool:
        """Whether there are enough for all, with a page more of tokens for the `growing`."""
        needs = [self._need(own, 0) for own in sequences]
        needs += [self._need(own, PAGE_SIZE) for own in growing]
        return sum(needs) <= self.pool.size

    def held_by(self, sequence: Sequence) -> dict[int, int]:
        return self._held.get(sequence, {})

    def _within_window(self, length: int) -> range:
        """The places of the pages that the token after so many others sees."""
        return range(max(0, length - self._window + 1) // PAGE_SIZE, pages_for(length))

    def _cached(self, chain: Chain, length: int) -> dict[int, int | None]:
        return {i: self.pool.find(chain.content(i, length)) for i in self._within_window(length)}

    def can_resume(self, chain: Chain, length: int) -> bool:
        return None not in self._cached(chain, length).values()

    def resume(self, sequence: Sequence, chain: Chain) -> None:
        """For a sequence that has just skipped ahead."""
        found = self._cached(chain, sequence.cached).items()
        held = {place: self.pool.hold(page) for place, page in found if page is not None}
        self.free(sequence)
        self._held[sequence] = held

    def prepare(self, sequence: Sequence, count: int) -> None:
        held = self._held.setdefault(sequence, {})
        for place in range(sequence.cached // PAGE_SIZE, pages_for(sequence.cached + count)):
            if place not in held:
                held[place] = self.pool.take()

    def advance(self, sequence: Sequence, chain: Chain | None, count: int) -> None:
        """After a step, which `sequence.cached` already counts."""
        held = self._held[sequence]
        length = sequence.cached
        if chain:
            for place in range((length - count) // PAGE_SIZE, length // PAGE_SIZE):
                self.pool.cached.add(held[place], chain.content(place, length))
        for place in [place for place in held if place < self._within_window(length).start]:
            self.pool.release(held.pop(place))

    def free(self, sequence: Sequence) -> None:
        for page in self._held.pop(sequence, {}).values():
            self.pool.release(page)
