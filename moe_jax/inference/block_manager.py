"""Hands out the KV cache's pages. A sequence has only those that its tokens need so far.

Sequences that begin alike share their full pages by reference. Layers with a window or a recurrent
state have pools of their own, and a prefix is reused only as far as each of those still has it.
"""

from collections.abc import Callable

from moe_jax.inference.pool import Pool, pages_for
from moe_jax.inference.prefix_cache import Chain, Match
from moe_jax.inference.recurrent_slots import RecurrentSlots
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.window_pages import WindowPages
from moe_jax.model.mixers import PAGE_SIZE, Room

CopyPage = Callable[[int, int], None]  # From one page to another.


class BlockManager:
    """Keeps each sequence's pages. Given `copy_page`, it also keeps a prefix cache."""

    def __init__(
        self,
        pages: int,
        copy_page: CopyPage | None = None,
        windows: WindowPages | None = None,
        slots: RecurrentSlots | None = None,
    ) -> None:
        self.total_pages = pages
        self.windows = windows
        self.slots = slots
        self._stores: list[WindowPages | RecurrentSlots] = [own for own in (windows, slots) if own]
        self._copy_page = copy_page
        self._pool = Pool(pages)
        self._owned: dict[Sequence, list[int]] = {}
        self._version = 0  # Of all that steers the model.

    @property
    def available_pages(self) -> int:
        return self._pool.available

    @property
    def used_pages(self) -> Room:
        in_windows = self.windows.pool.size - self.windows.pool.available if self.windows else 0
        return Room(self.total_pages - self.available_pages, in_windows)

    @property
    def use_ratio(self) -> float:
        """Of whichever kind of pages is closer to running out."""
        used = self.used_pages
        window_pages = self.windows.pool.size if self.windows else 1
        return max(used.pages / self.total_pages, used.window_pages / window_pages)

    def pages_of(self, sequence: Sequence) -> list[int]:
        return self._owned.get(sequence, [])

    def pages_missing(self, sequence: Sequence) -> int:
        """How many more pages it needs for the tokens that it has now."""
        return pages_for(len(sequence.tokens)) - len(self.pages_of(sequence))

    def can_allocate(self, sequence: Sequence) -> bool:
        fits_windows = not self.windows or self.windows.fit({*self._owned, sequence})
        return fits_windows and self.pages_missing(sequence) <= self.available_pages

    def allocate(self, sequence: Sequence) -> None:
        """Gives it the pages that it is missing. They must be free."""
        new = [self._pool.take() for _ in range(self.pages_missing(sequence))]
        self._owned.setdefault(sequence, []).extend(new)

    def free(self, sequence: Sequence) -> None:
        pages = self._owned.pop(sequence, [])
        if pages and sequence.chain and sequence.cached % PAGE_SIZE:
            self._cache_page(sequence.chain, pages, sequence.cached // PAGE_SIZE, sequence.cached)
        for page in reversed(pages):  # A prefix is then evicted from its end.
            self._pool.release(page)
        for store in self._stores:
            store.free(sequence)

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

    def _cached_pages(self, sequence: Sequence) -> list[Match]:
        """Cached pages, from the one that it has reached. Its last token is always computed."""
        chain = self._chain(sequence)
        if not chain or sequence.needs_every_token:
            return []
        first = sequence.cached // PAGE_SIZE
        return list(self._pool.cached.matches(chain, first, len(sequence.tokens) - 1))

    def _shared_length(self, sequence: Sequence, matches: list[Match]) -> int:
        whole = sum(match.length == PAGE_SIZE for match in matches)
        return (sequence.cached // PAGE_SIZE + whole) * PAGE_SIZE

    def _matches(self, sequence: Sequence) -> list[Match]:
        """Those of the cached pages that it can skip."""
        matches = self._cached_pages(sequence)
        if not (matches and self._stores):
            return matches
        chain = sequence.chain
        assert chain
        for length in range(self._shared_length(sequence, matches), sequence.cached, -PAGE_SIZE):
            if all(store.can_resume(chain, length) for store in self._stores):
                return matches[: length // PAGE_SIZE - sequence.cached // PAGE_SIZE]
        return []

    def plan_prefill(self, sequence: Sequence) -> int:
        """How many of its tokens a step of prefill may take."""
        end = len(sequence.tokens)
        if self.slots and self._chain(sequence):
            shared = self._shared_length(sequence, self._cached_pages(sequence))
            end = self.slots.choose_stop(sequence, shared)
        count = end - sequence.cached
        return min(count, self.windows.chunk) if self.windows else count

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
        matches = self._matches(sequence)
        for index, match in enumerate(matches, sequence.cached // PAGE_SIZE):
            if match.length == PAGE_SIZE:
                self._pool.hold(match.page)
                if index < len(pages):
                    self._pool.release(pages[index])
                    pages[index] = match.page
                else:
                    pages.append(match.page)
                self._skip_to(sequence, (index + 1) * PAGE_SIZE)
        if matches and sequence.chain:
            for store in self._stores:
                store.resume(sequence, sequence.chain)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """For a sequence that has all its pages. It also copies a page that matches in part."""
        self.share_prefix(sequence)
        index, written = divmod(sequence.cached, PAGE_SIZE)
        for match in self._matches(sequence):
            if match.length > written:
                assert self._copy_page
                own = self._owned[sequence][index]
                self._pool.cached.discard(own)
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
        self._pool.cached.add(pages[index], chain.content(index, length))

    def prepare(self, sequence: Sequence, count: int) -> None:
        """Before a step that has its next `count` tokens."""
        for store in self._stores:
            store.prepare(sequence, count)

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
        for store in self._stores:
            store.advance(sequence, chain, count)

    def forget_prefixes(self) -> None:
        """For when the model has changed. Running sequences keep their pages, but share no more."""
        self._version += 1
        for pool in (self._pool, *(own.pool for own in self._stores)):
            pool.forget_all()
