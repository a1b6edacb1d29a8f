"""Decides whether a document that spells out special tokens means them, or only mentions them."""

import re

from moe_jax.config import SpecialTokens
from moe_jax.data.tokenizers import Tokenizer
from moe_jax.errors import InputError


class SpecialTokenRule:
    """Under `auto`, a document means its special tokens if it begins with one and ends a line with
    one, as a chat template's output does. One within a line of other text is only mentioned."""

    def __init__(self, tokenizer: Tokenizer, setting: SpecialTokens) -> None:
        self._setting = setting
        self._is_rendered = False
        name = f"(?:{tokenizer.special_pattern})"
        self._anywhere = re.compile(name)
        self._at_start = re.compile(rf"\s*{name}")
        self._at_line_end = re.compile(rf"{name}[ \t]*$", re.MULTILINE)

    def means_tokens(self, piece: str, is_first: bool) -> bool:
        """Takes each document's pieces in order."""
        if self._setting != "auto":
            return self._setting == "tokens"
        if is_first:
            self._is_rendered = False
        if self._is_rendered or not self._anywhere.search(piece):
            return self._is_rendered
        opening = self._at_start.match(piece) if is_first else None
        line_end = self._at_line_end.search(piece)
        if opening and line_end:
            self._is_rendered = True
        elif unclear := opening or line_end:
            context = piece[max(0, unclear.start() - 30) : unclear.end() + 30]
            raise InputError(
                f"the text {context!r} may mean the special token {unclear[0].strip()}; set "
                "data.special_tokens=tokens if it does, and data.special_tokens=text if not"
            )
        return self._is_rendered
