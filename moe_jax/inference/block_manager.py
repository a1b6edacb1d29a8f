"""Hands out the KV cache's pages. A sequence has only those that its tokens need so far."""

import heapq

from moe_jax.inference.sequence import Sequence
from moe_jax.model.mixers import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class BlockManager:
    def __init__(self, pages: int) -> None:
        self._total = pages
        # A heap, so that the lowest pages are used again before fresh memory is touched.
        self._free = list(range(pages))
        self._owned: dict[Sequence, list[int]] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def use_ratio(self) -> float:
        return 1 - len(self._free) / self._total

    def pages_of(self, sequence: Sequence) -> list[int]:
        return self._owned.get(sequence, [])

    def pages_missing(self, sequence: Sequence) -> int:
        """How many more pages it needs for the tokens that it has now."""
        return pages_for(len(sequence.tokens)) - len(self.pages_of(sequence))

    def allocate(self, sequence: Sequence) -> None:
        """Gives it the pages that it is missing. They must be free."""
        new = [heapq.heappop(self._free) for _ in range(self.pages_missing(sequence))]
        self._owned.setdefault(sequence, []).extend(new)

    def free(self, sequence: Sequence) -> None:
        for page in self._owned.pop(sequence, []):
            heapq.heappush(self._free, page)
