"""Turns tokens into text as they come, and never shows what it may have to take back."""

import itertools
import re
from collections.abc import Collection, Sequence

from moe_jax.data import Tokenizer

_CONTEXT_TOKENS = 4
_INCOMPLETE = "\ufffd"

# A special token has no text, so one that a stop string names stands as a lone surrogate, which no
# decoded text has.
_FIRST_MARK = 0xD800
_MARKS = re.compile("[\ud800-\udfff]")


class TextStream:
    """Holds back half of a character, and whatever may turn out to begin a stop string.

    Special tokens add no text, except that those in `shown` add their names.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        shown: Collection[int] = (),
    ) -> None:
        self._shown_tokens = shown
        self._decode = tokenizer.decode
        self._special = tokenizer.special_names
        self._marks: dict[int, str] = {}
        self._stop = {*stop, *map(self._marked, stop)}
        # A token's text can depend on those before it, as its leading space does.
        plain = (token for token in reversed(prompt) if token not in self._special)
        context = list(itertools.islice(plain, 2 * _CONTEXT_TOKENS))[::-1]
        start = max(0, len(context) - _CONTEXT_TOKENS)
        # Some tokenizers give up on a whole run of bytes that begins within a character.
        starts = range(start, -1, -1)
        whole = (i for i in starts if not self._decode(context[i:]).startswith(_INCOMPLETE))
        self._window = context[next(whole, start) :]
        self._shown = len(self._window)
        self._held = ""
        self.stopped = False

    def _marked(self, stop: str) -> str:
        named = [(token, name) for token, name in self._special.items() if name in stop]
        for token, name in sorted(named, key=lambda pair: -len(pair[1])):
            mark = self._marks.setdefault(token, chr(_FIRST_MARK + len(self._marks)))
            stop = stop.replace(name, mark)
        return stop

    def _take_text(self, is_final: bool) -> None:
        text = self._decode(self._window)
        if is_final or not text.endswith(_INCOMPLETE):
            new = text[len(self._decode(self._window[: self._shown])) :]
            self._held += new
            if new:
                del self._window[: self._shown]
                self._shown = len(self._window)

    def add(self, tokens: Sequence[int], is_last: bool = False) -> str:
        """The text that is now certain."""
        for token in tokens:
            if token in self._marks:
                self._take_text(is_final=True)
                self._held += self._marks[token]
            elif token in self._shown_tokens:
                self._take_text(is_final=True)
                self._held += self._special[token]
            elif token not in self._special:
                self._window.append(token)
        self._take_text(is_last)

        found = [place for stop in self._stop if (place := self._held.find(stop)) >= 0]
        self.stopped = bool(found)
        certain_end = len(self._held) if is_last else self._first_doubtful()
        end = min(found, default=certain_end)
        certain = self._held[:end]
        self._held = self._held[end:]
        return _MARKS.sub("", certain)

    def _first_doubtful(self) -> int:
        places = range(len(self._held))
        doubtful = (
            i for i in places if any(stop.startswith(self._held[i:]) for stop in self._stop)
        )
        return next(doubtful, len(self._held))
