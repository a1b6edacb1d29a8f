"""Hands out the KV cache's pages. A sequence has only those that its tokens need so far.

Sequences that begin alike share their full pages by reference. A page that no sequence uses stays
in the prefix cache until it is needed for something else, the least recently used first.
"""

import collections
import heapq
from collections.abc import Callable

from moe_jax.inference.prefix_cache import Chain, Match, PrefixCache
from moe_jax.inference.sequence import Sequence
from moe_jax.model.mixers import PAGE_SIZE

CopyPage = Callable[[int, int], None]  # From one page to another.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class BlockManager:
    """Keeps each sequence's pages. Given `copy_page`, it also keeps a prefix cache."""

    def __init__(self, pages: int, copy_page: CopyPage | None = None) -> None:
        self.total_pages = pages
        self._copy_page = copy_page
        # A heap, so that the lowest pages are used again before fresh memory is touched.
        self._free = list(range(pages))
        self._evictable = collections.OrderedDict[int, None]()  # Cached pages, the oldest first.
        self._ref_counts = [0] * pages
        self._owned: dict[Sequence, list[int]] = {}
        self._prefixes = PrefixCache()
        self._version = 0  # Of all that steers the model.

    @property
    def available_pages(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def use_ratio(self) -> float:
        return 1 - self.available_pages / self.total_pages

    def pages_of(self, sequence: Sequence) -> list[int]:
        return self._owned.get(sequence, [])

    def pages_missing(self, sequence: Sequence) -> int:
        """How many more pages it needs for the tokens that it has now."""
        return pages_for(len(sequence.tokens)) - len(self.pages_of(sequence))

    def _hold(self, page: int) -> int:
        self._evictable.pop(page, None)
        self._ref_counts[page] += 1
        return page

    def _release(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page]:
            return
        if page in self._prefixes:
            self._evictable[page] = None
        else:
            heapq.heappush(self._free, page)

    def _new_page(self) -> int:
        page = heapq.heappop(self._free) if self._free else next(iter(self._evictable))
        self._prefixes.discard(page)
        return self._hold(page)

    def allocate(self, sequence: Sequence) -> None:
        """Gives it the pages that it is missing. They must be free."""
        new = [self._new_page() for _ in range(self.pages_missing(sequence))]
        self._owned.setdefault(sequence, []).extend(new)

    def free(self, sequence: Sequence) -> None:
        pages = self._owned.pop(sequence, [])
        if pages and sequence.chain and sequence.cached % PAGE_SIZE:
            self._cache_page(sequence.chain, pages, sequence.cached // PAGE_SIZE, sequence.cached)
        for page in reversed(pages):  # A prefix is then evicted from its end.
            self._release(page)

    def _salt(self, sequence: Sequence) -> bytes:
        own = (sequence.tenant, sequence.cache_scope, sequence.k, sequence.in_rollout)
        return repr((self._version, own)).encode()

    def _chain(self, sequence: Sequence) -> Chain | None:
        """None if its pages can be neither shared nor reused, as when its salt has changed."""
        if not self._copy_page:
            return None
        salt = self._salt(sequence)
        if not sequence.chain or sequence.chain.salt != salt:
            sequence.chain = None if sequence.cached else Chain(salt, sequence.tokens)
        return sequence.chain

    def _matches(self, sequence: Sequence) -> list[Match]:
        """Cached pages, from the one that it has reached. Its last token is always computed."""
        chain = self._chain(sequence)
        if not chain or sequence.needs_every_token:
            return []
        first = sequence.cached // PAGE_SIZE
        return list(self._prefixes.matches(chain, first, len(sequence.tokens) - 1))

    def pages_ready_for(self, sequence: Sequence) -> list[int]:
        """The pages that a waiting sequence would start with: its own, or else cached ones."""
        if own := self.pages_of(sequence):
            return own
        return [page for page, length in self._matches(sequence) if length == PAGE_SIZE]

    def _skip_to(self, sequence: Sequence, length: int) -> None:
        if not sequence.generated:
            sequence.reused += length - sequence.cached
        sequence.cached = length
        sequence.has_begun = True

    def share_prefix(self, sequence: Sequence) -> None:
        """Gives a sequence the cached full pages that it would otherwise compute."""
        pages = self._owned.setdefault(sequence, [])
        for index, match in enumerate(self._matches(sequence), sequence.cached // PAGE_SIZE):
            if match.length == PAGE_SIZE:
                self._hold(match.page)
                if index < len(pages):
                    self._release(pages[index])
                    pages[index] = match.page
                else:
                    pages.append(match.page)
                self._skip_to(sequence, (index + 1) * PAGE_SIZE)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """For a sequence that has all its pages. It also copies a page that matches in part."""
        self.share_prefix(sequence)
        index, written = divmod(sequence.cached, PAGE_SIZE)
        for match in self._matches(sequence):
            if match.length > written:
                assert self._copy_page
                own = self._owned[sequence][index]
                self._prefixes.discard(own)
                self._copy_page(match.page, own)
                self._skip_to(sequence, index * PAGE_SIZE + match.length)

    def would_repeat(self, sequence: Sequence, other: Sequence, count: int) -> bool:
        """Whether `other` is about to compute the same next `count` tokens, for it to reuse."""
        chain = self._chain(sequence)
        end = sequence.cached + count
        if not chain or sequence.needs_every_token or end >= len(sequence.tokens):
            return False
        others_chain = self._chain(other)
        is_alike = others_chain is not None and others_chain.salt == chain.salt
        return is_alike and other.cached < end and other.tokens[:end] == sequence.tokens[:end]

    def _cache_page(self, chain: Chain, pages: list[int], index: int, length: int) -> None:
        self._prefixes.add(pages[index], chain.content(index, length))

    def advance(self, sequence: Sequence, count: int) -> None:
        """Records that its next `count` tokens were computed, and offers their pages to others."""
        chain = self._chain(sequence)
        first = sequence.cached // PAGE_SIZE
        was_prefilling = sequence.is_prefilling
        sequence.cached += count
        end = pages_for(sequence.cached) if was_prefilling else sequence.cached // PAGE_SIZE
        if chain:
            for index in range(first, end):
                self._cache_page(chain, self._owned[sequence], index, sequence.cached)

    def forget_prefixes(self) -> None:
        """For when the model has changed. Running sequences keep their pages, but share no more."""
        self._version += 1
        self._prefixes = PrefixCache()
        while self._evictable:
            heapq.heappush(self._free, self._evictable.popitem()[0])
