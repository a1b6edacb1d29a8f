"""Cuts documents into the windows that a model is scored on: all of them, or an even sample."""

import collections
import heapq
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict, Unpack

import numpy as np

from moe_jax.config import DataConfig, SpecialTokens
from moe_jax.data.conversations import Conversation
from moe_jax.data.examples import examples_of
from moe_jax.data.records import Entry
from moe_jax.data.sources import Purpose, find_source
from moe_jax.data.special_tokens import SpecialTokenRule
from moe_jax.data.tokenizers import Tokenizer
from moe_jax.errors import require

log = logging.getLogger(__name__)

# A sample is drawn in two stages: a pool of text, which alone is tokenised, and then its windows.
_MIN_POOL_CHARS = 1 << 21
_POOL_CHARS_PER_TOKEN = 12
_STRETCH_CHARS_PER_TOKEN = 64  # The pool's parts are many windows long, so that few are cut short.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_REPORT_SECONDS = 10


class TextOptions(TypedDict, total=False):
    """How text is read, as by the fields of `DataConfig` with these names."""

    text_field: str
    exclude: tuple[str, ...]
    splits: bool
    special_tokens: SpecialTokens


def text_config(path: str | Path, **options: Unpack[TextOptions]) -> DataConfig:
    unknown = options.keys() - TextOptions.__annotations__.keys()
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return DataConfig(path=str(path), **options)


class Window(NamedTuple):
    """Part of one document. Each token but the first is predicted from those before it."""

    domain: str
    tokens: np.ndarray
    continues: bool  # Whether its first token is only there to predict the second.
    weight: float = 1  # How many of its domain's tokens each of its own stands for.
    has_loss: np.ndarray | None = None  # Of a conversation: for each token, whether it is scored.

    @property
    def is_scored(self) -> np.ndarray:
        """For each token but the first."""
        count = len(self.tokens)
        return np.ones(count - 1, bool) if self.has_loss is None else self.has_loss[1:count]


class _Piece(NamedTuple):
    text: str
    means_special_tokens: bool
    is_first: bool  # Of its document.
    conversation: Conversation | None = None  # If it is one. Its text then only gives its size.


class _Stretch(NamedTuple):
    """Consecutive pieces of a document. These sort with the first to be dropped first."""

    priority: float
    number: int
    chars: int
    pieces: list[_Piece]


def _priority(number: int) -> float:
    """However many are taken in order of this, they are spread evenly over all numbers so far."""
    return (0.5 + number * _GOLDEN_RATIO) % 1


def _pieces(documents: Iterable[Entry], rule: SpecialTokenRule) -> Iterator[_Piece]:
    for document in documents:
        if isinstance(document, Conversation):
            yield _Piece(document.text, False, True, document)
            continue
        for number, text in enumerate(document):
            yield _Piece(text, rule.means_tokens(text, number == 0), number == 0)


def _whole_conversations(
    domain: str, conversations: Iterable[Conversation], tokenizer: Tokenizer, length: int
) -> Iterator[Window]:
    too_long = []
    for conversation in conversations:
        for tokens, has_loss in examples_of(conversation, tokenizer):
            if len(tokens) - 1 > length:
                too_long.append(len(tokens) - 1)
            else:
                yield Window(domain, tokens, False, has_loss=has_loss)
    if too_long:
        log.warning(
            "Left out %d conversations of %s, which are longer than seq_len (%d). "
            "The longest needs %d",
            *(len(too_long), domain, length, max(too_long)),
        )


def _cut(
    domain: str, pieces: Iterable[_Piece], tokenizer: Tokenizer, length: int
) -> Iterator[Window]:
    for is_text, own in itertools.groupby(pieces, lambda piece: piece.conversation is None):
        if is_text:
            yield from _cut_text(domain, own, tokenizer, length)
        else:
            conversations = (piece.conversation for piece in own if piece.conversation)
            yield from _whole_conversations(domain, conversations, tokenizer, length)


def _cut_text(
    domain: str, pieces: Iterable[_Piece], tokenizer: Tokenizer, length: int
) -> Iterator[Window]:
    """A window begins with BOS if the tokenizer has one, or else with the last token predicted."""
    bos = tokenizer.bos
    size = length if bos else length + 1
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1)
    rest: list[int] = []
    continues = False
    for piece in itertools.chain(pieces, [_Piece("", False, True)]):
        tokens = tokenizer.encode([piece.text], piece.means_special_tokens)[0].tolist()
        if piece.is_first:
            if len(bos + rest) > 1:
                yield Window(domain, np.array(bos + rest, dtype), continues)
            rest = []
            continues = False
            if piece.means_special_tokens and tokens[:1] == bos:
                tokens = tokens[len(bos) :]
        rest += tokens
        start = 0
        while len(rest) - start >= size:
            yield Window(domain, np.array(bos + rest[start : start + size], dtype), continues)
            start += length
            continues = True
        rest = rest[start:]


def _stretches(pieces: Iterable[_Piece], least_chars: int) -> Iterator[tuple[list[_Piece], int]]:
    stretch: list[_Piece] = []
    chars = 0
    for piece in pieces:
        if chars and (piece.is_first or chars >= least_chars):
            yield stretch, chars
            stretch = []
            chars = 0
        if piece.text:
            stretch.append(piece)
            chars += len(piece.text)
    if chars:
        yield stretch, chars


class _Pool:
    """An even sample of one domain's text, kept while all of that text goes by."""

    def __init__(self) -> None:
        self.chars = 0
        self.chars_seen = 0
        self._heap: list[_Stretch] = []
        self._numbers = itertools.count()
        self._least_priority = 0.0

    def add(self, pieces: list[_Piece], chars: int) -> None:
        number = next(self._numbers)
        self.chars_seen += chars
        if (priority := _priority(number)) >= self._least_priority:
            heapq.heappush(self._heap, _Stretch(priority, number, chars, pieces))
            self.chars += chars

    def shrink(self, least_chars: int) -> None:
        while self._heap and self.chars - self._heap[0].chars >= least_chars:
            dropped = heapq.heappop(self._heap)
            self.chars -= dropped.chars
            self._least_priority = dropped.priority

    def pieces(self) -> Iterator[_Piece]:
        """In the text's order. What follows a gap counts as a new document."""
        expected = 0
        for stretch in sorted(self._heap, key=lambda stretch: stretch.number):
            first, *others = stretch.pieces
            yield first._replace(is_first=first.is_first or stretch.number != expected)
            yield from others
            expected = stretch.number + 1


def _fill_pools(
    domains: dict[str, Iterable[_Piece]], length: int, max_tokens: int
) -> dict[str, _Pool]:
    """Reads all of the text once. Domains share a budget, and small ones leave more for others."""
    budget = share = max(_MIN_POOL_CHARS, _POOL_CHARS_PER_TOKEN * max_tokens)
    pools: dict[str, _Pool] = {}
    reported = time.monotonic()
    for name, pieces in domains.items():
        pool = pools[name] = _Pool()
        for stretch, chars in _stretches(pieces, _STRETCH_CHARS_PER_TOKEN * length):
            pool.add(stretch, chars)
            pool.shrink(share)
            if time.monotonic() - reported > _REPORT_SECONDS:
                log.info("Sampling %s: %s characters so far", name, f"{pool.chars_seen:,}")
                reported = time.monotonic()
        if sum(min(pool.chars, share) for pool in pools.values()) > 2 * budget:
            share //= 2
            for pool in pools.values():
                pool.shrink(share)
    return pools


def _predicted(windows: Iterable[Window]) -> int:
    return sum(len(window.tokens) - 1 for window in windows)


def _sample(
    sizes: Mapping[str, float],
    candidates_of: Callable[[str], list[Window]],
    length: int,
    max_tokens: int,
) -> list[Window]:
    """The domains take turns, the largest first, at giving about one window's tokens."""
    candidates: dict[str, list[Window]] = {}
    taken: dict[str, dict[int, Window]] = collections.defaultdict(dict)

    def in_even_order(name: str) -> Iterator[tuple[int, Window]]:
        candidates[name] = candidates_of(name)
        yield from sorted(enumerate(candidates[name]), key=lambda item: _priority(item[0]))

    by_size = sorted(sizes, key=lambda name: -sizes[name])
    turns = collections.deque((name, in_even_order(name)) for name in by_size)
    left = max_tokens
    while turns and left:
        name, windows = turns.popleft()
        turn_end = max(0, left - length)
        for number, window in windows:
            if window.has_loss is None:  # A conversation that is cut might have no answer left.
                window = window._replace(tokens=window.tokens[: left + 1])
            taken[name][number] = window
            left = max(0, left - (len(window.tokens) - 1))
            if left <= turn_end:
                turns.append((name, windows))
                break
    if missed := len(sizes) - len(candidates):
        log.info(
            "A sample of %s tokens leaves out the %d smallest of %d domains",
            *(f"{max_tokens:,}", missed, len(sizes)),
        )

    sample = []
    for name in filter(taken.__contains__, sizes):
        thinning = _predicted(candidates[name]) / _predicted(taken[name].values())
        sample += [w._replace(weight=w.weight * thinning) for _, w in sorted(taken[name].items())]
    return sample


def read_windows(
    data: DataConfig,
    tokenizer: Tokenizer,
    length: int,
    max_tokens: int | None = None,
    purpose: Purpose = "scoring",
) -> Iterator[Window]:
    """Windows that predict up to `length` tokens each, in the order of the text.

    With `max_tokens`, they are a sample of all of it. The first is read at once, so that a wrong
    path is refused before a model is loaded.
    """
    require(max_tokens is None or max_tokens > 0, f"max_tokens must be above 0, got {max_tokens}")
    source = find_source(data, purpose)
    rule = SpecialTokenRule(tokenizer, data.special_tokens)
    domains: dict[str, Iterable[_Piece]] = {
        name: _pieces(documents, rule) for name, documents in source.domains.items()
    }

    if max_tokens:
        pools = _fill_pools(domains, length, max_tokens)

        def candidates_of(name: str) -> list[Window]:
            pool = pools[name]
            own = _cut(name, pool.pieces(), tokenizer, length)
            return [window._replace(weight=pool.chars_seen / pool.chars) for window in own]

        sizes = {name: pool.chars_seen for name, pool in pools.items()}
        windows = iter(_sample(sizes, candidates_of, length, max_tokens))
    else:
        windows = (w for name, own in domains.items() for w in _cut(name, own, tokenizer, length))
    first = list(itertools.islice(windows, 1))
    require(first, f"{source.name} holds no text of two tokens or more, nor an answer that fits")
    return itertools.chain(first, windows)


def resample(
    windows: list[Window], tokenizer: Tokenizer, length: int, max_tokens: int
) -> list[Window]:
    """A smaller sample of a sample, in windows that may be shorter."""
    domains = collections.defaultdict(list)
    for window in windows:
        if window.has_loss is not None:  # An answer needs all of its prompt.
            domains[window.domain].append(window)
            continue
        for start in range(0, len(window.tokens) - 1, length):
            tokens = window.tokens[start : start + length + 1].copy()
            tokens[: len(tokenizer.bos)] = tokenizer.bos
            continues = window.continues or start > 0
            domains[window.domain].append(window._replace(tokens=tokens, continues=continues))
    sizes = {name: own[0].weight * _predicted(own) for name, own in domains.items()}
    return _sample(sizes, domains.__getitem__, length, max_tokens)


def hold_out_quarter(windows: Iterable[Window]) -> tuple[list[Window], list[Window]]:
    """Windows to fit to, and to hold out: every fourth of each domain, so both cover all of it."""
    windows = list(windows)
    counts = collections.Counter(window.domain for window in windows)
    groups = collections.defaultdict(list)
    for number, window in enumerate(windows):
        groups[window.domain if counts[window.domain] > 1 else None].append(number)
    held_out: dict[int, float] = {}  # With how many windows each stands for.
    for group in (group for group in groups.values() if len(group) > 1):
        count = max(1, round(len(group) / 4))
        places = (np.arange(count) + 0.5) * len(group) / count
        held_out |= {group[int(place)]: len(group) / count for place in places}
    return (
        [window for number, window in enumerate(windows) if number not in held_out],
        [windows[n]._replace(weight=windows[n].weight * more) for n, more in held_out.items()],
    )
