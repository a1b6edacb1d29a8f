"""Lines an answer's tokens up with its text, so that their bytes join to just that text."""

import codecs
import collections
from collections.abc import Collection, Sequence
from typing import NamedTuple

from moe_jax.data import Tokenizer


class Token(NamedTuple):
    id: int
    log_prob: float | None = None  # None for a prompt's first.
    top_logprobs: dict[int, float] | None = None


class Aligned(NamedTuple):
    token: Token
    data: bytes  # What it adds to the text: nothing for BOS or EOS, or within a stop string.
    offset: int  # Of the character in which it begins.
    begins_text: bool  # Whether only special tokens came before it.


class Aligner:
    """Follows one choice. It holds a token back until its text is certain."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], shown: Collection[int] = ()
    ) -> None:
        self._hidden = tokenizer.special_names.keys() - shown
        self._tokenizer = tokenizer
        self._begins_text = all(token in tokenizer.special_names for token in prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # A prompt of ids may end within a character, whose other bytes then add no text.
        self._decoder.decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))
        self._decoded = -1 if self._decoder.getstate()[0] else 0  # Characters that are complete.
        self._shown = 0  # Characters that the answer has so far.
        self._held: collections.deque[tuple[Aligned, Sequence[int]]] = collections.deque()

    def _length(self) -> int:
        """In characters, with one that is not yet complete."""
        return self._decoded + bool(self._decoder.getstate()[0])

    def _hold(self, token: Token, is_shown: bool) -> None:
        data = self._tokenizer.token_bytes(token.id, self._begins_text) if is_shown else b""
        offset = self._length()
        places = []  # For each byte, the character that it belongs to.
        for byte in data:
            self._decoded += len(self._decoder.decode(bytes([byte])))
            places.append(self._length() - 1)
        in_prompt = places.count(-1)
        data = data[in_prompt:]
        places = places[in_prompt:]
        offset = min(places, default=offset)
        self._held.append((Aligned(token, data, offset, self._begins_text), places))
        self._begins_text &= token.id in self._tokenizer.special_names

    def _release(self, is_last: bool) -> list[Aligned]:
        released = []
        while self._held and (is_last or max(self._held[0][1], default=-1) < self._shown):
            aligned, places = self._held.popleft()
            kept = sum(place < self._shown for place in places)
            offset = min(aligned.offset, self._shown)
            released.append(aligned._replace(data=aligned.data[:kept], offset=offset))
        return released

    def echo(self, prompt: list[Token], hides_first: bool) -> tuple[str, list[Aligned]]:
        """The prompt's text and tokens. Special tokens are shown, but for an added BOS."""
        self._begins_text = True
        self._decoder.reset()
        self._decoded = 0
        for index, token in enumerate(prompt):
            self._hold(token, is_shown=index > 0 or not hides_first)
        text = b"".join(aligned.data for aligned, _ in self._held).decode(errors="replace")
        self._shown = len(text)
        return text, self._release(is_last=True)

    def add(self, token: Token | None, text: str, is_last: bool, is_eos: bool) -> list[Aligned]:
        """Takes a generated token and the text that came with it. Gives those now certain."""
        if token:
            self._hold(token, is_shown=not is_eos and token.id not in self._hidden)
        self._shown += len(text)
        return self._release(is_last)
