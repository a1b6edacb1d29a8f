"""Numbered pages or slots, which sequences share by reference.

One that no sequence holds stays in the prefix cache until it is needed for something else, the
least recently used first.
"""

import collections
import heapq

from moe_jax.inference.prefix_cache import Content, PrefixCache
from moe_jax.model.mixers import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Pool:
    """Attributes:
    cached: finds the numbers that hold some tokens' state.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.cached = PrefixCache()
        # A heap, so that the lowest are used again before fresh memory is touched.
        self._free = list(range(size))
        self._evictable = collections.OrderedDict[int, None]()  # The oldest first.
        self._ref_counts = [0] * size

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def find(self, content: Content) -> int | None:
        """The one that is cached for this full page."""
        number, length = self.cached.best_match(content)
        return number if length == PAGE_SIZE else None

    def hold(self, number: int) -> int:
        self._evictable.pop(number, None)
        self._ref_counts[number] += 1
        return number

    def release(self, number: int) -> None:
        self._ref_counts[number] -= 1
        if self._ref_counts[number]:
            return
        if number in self.cached:
            self._evictable[number] = None
        else:
            heapq.heappush(self._free, number)

    def take(self) -> int:
        """Holds one that is available, to be written anew."""
        number = heapq.heappop(self._free) if self._free else next(iter(self._evictable))
        self.cached.discard(number)
        return self.hold(number)

    def forget(self, number: int) -> None:
        self.hold(number)
        self.cached.discard(number)
        self.release(number)

    def forget_all(self) -> None:
        self.cached = PrefixCache()
        while self._evictable:
            heapq.heappush(self._free, self._evictable.popitem()[0])
