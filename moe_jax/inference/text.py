"""Turns tokens into text as they come, and never shows what it may have to take back."""

from collections.abc import Sequence

from moe_jax.data import Tokenizer

_CONTEXT_TOKENS = 4
_INCOMPLETE = "\ufffd"


class TextStream:
    """Holds back half of a character, and whatever may turn out to begin a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str] = ()
    ) -> None:
        self._decode, self._stop = tokenizer.decode, stop
        # A token's text can depend on those before it, as its leading space does.
        start = max(0, len(prompt) - _CONTEXT_TOKENS)
        # Some tokenizers give up on a whole run of bytes that begins within a character.
        starts = range(start, max(-1, start - 4), -1)
        whole = (i for i in starts if not self._decode(prompt[i:]).startswith(_INCOMPLETE))
        self._window = list(prompt[next(whole, start) :])
        self._shown, self._held = len(self._window), ""
        self.stopped = False

    def add(self, tokens: Sequence[int], is_last: bool = False) -> str:
        """The text that is now certain."""
        self._window += tokens
        text = self._decode(self._window)
        if is_last or not text.endswith(_INCOMPLETE):
            new = text[len(self._decode(self._window[: self._shown])) :]
            self._held += new
            if new:
                del self._window[: self._shown]
                self._shown = len(self._window)

        found = [place for stop in self._stop if (place := self._held.find(stop)) >= 0]
        self.stopped = bool(found)
        end = min(found) if found else len(self._held) if is_last else self._first_doubtful()
        certain, self._held = self._held[:end], self._held[end:]
        return certain

    def _first_doubtful(self) -> int:
        places = range(len(self._held))
        doubtful = (
            i for i in places if any(stop.startswith(self._held[i:]) for stop in self._stop)
        )
        return next(doubtful, len(self._held))
