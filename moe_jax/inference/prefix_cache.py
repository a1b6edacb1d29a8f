"""Finds the pages of the KV cache that already hold the start of a sequence.

A page is filed under its *key*: a hash of all the tokens before it, and of a *salt*, which stands
for everything else that its keys and values depend on.
"""

import bisect
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from moe_jax.model.mixers import PAGE_SIZE

_TOKEN_BYTES = 4


class Content(NamedTuple):
    """What one page holds. The last page of a sequence may have fewer than PAGE_SIZE tokens."""

    key: bytes
    tokens: bytes


class Chain:
    """The contents of one growing sequence's pages. Each full page is hashed only once."""

    def __init__(self, salt: bytes, tokens: list[int]) -> None:
        self.salt = salt
        self._tokens = tokens
        self._full: list[Content] = []
        self._next_key = hashlib.sha256(b"salt" + salt).digest()

    def _next_page(self, length: int) -> Content:
        tokens = self._tokens[len(self._full) * PAGE_SIZE : length]
        return Content(self._next_key, np.array(tokens, np.int32).tobytes())

    def content(self, index: int, length: int) -> Content:
        """Of the page at `index`, counting only the sequence's first `length` tokens."""
        count = min(PAGE_SIZE, length - index * PAGE_SIZE)
        while len(self._full) < index + count // PAGE_SIZE:
            self._full.append(self._next_page((len(self._full) + 1) * PAGE_SIZE))
            self._next_key = hashlib.sha256(b"page" + b"".join(self._full[-1])).digest()
        if index == len(self._full):
            return self._next_page(length)
        key, tokens = self._full[index]
        return Content(key, tokens[: count * _TOKEN_BYTES])


class Match(NamedTuple):
    page: int
    length: int  # How many of its tokens are the wanted ones.


def _common_length(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // _TOKEN_BYTES
    differ = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differ.argmax()) if differ.any() else count


class PrefixCache:
    """An index of pages by their contents."""

    def __init__(self) -> None:
        self._contents: dict[int, Content] = {}
        self._by_key: dict[bytes, list[tuple[bytes, int]]] = {}  # Sorted tokens and pages.

    def __contains__(self, page: int) -> bool:
        return page in self._contents

    def add(self, page: int, content: Content) -> None:
        self.discard(page)
        self._contents[page] = content
        bisect.insort(self._by_key.setdefault(content.key, []), (content.tokens, page))

    def discard(self, page: int) -> None:
        if content := self._contents.pop(page, None):
            entries = self._by_key[content.key]
            del entries[bisect.bisect_left(entries, (content.tokens, page))]
            if not entries:
                del self._by_key[content.key]

    def best_match(self, content: Content) -> Match:
        """The page that begins with most of these tokens. In sorted order, it is next to them."""
        entries = self._by_key.get(content.key, [])
        place = bisect.bisect_left(entries, (content.tokens, -1))
        best = Match(-1, 0)
        for tokens, page in reversed(entries[max(0, place - 1) : place + 1]):
            if tokens.startswith(content.tokens):
                return Match(page, len(content.tokens) // _TOKEN_BYTES)
            length = _common_length(tokens, content.tokens)
            if length > best.length:
                best = Match(page, length)
        return best

    def matches(self, chain: Chain, first: int, length: int) -> Iterator[Match]:
        """For the pages of a sequence from `first` on. Only the last match may be partial."""
        for index in range(first, -(-length // PAGE_SIZE)):
            match = self.best_match(chain.content(index, length))
            if match.length:
                yield match
            if match.length < PAGE_SIZE:
                return
