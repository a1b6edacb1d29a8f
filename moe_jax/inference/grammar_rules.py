"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Callable

from moe_jax.data.chat_formats import split_at_markers


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """`marker_token` gives the token that a marker such as `<think>` is, if there is one."""

    def __init__(self, marker_token: Callable[[str], int | None]) -> None:
        self._marker_token = marker_token
        self.lines = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{0,4}/"]

    def add(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self.lines)}"
        self.lines.append(f"{name}{options}: {body}")
        return name

    def add_recursive(self, body_with: Callable[[str], str]) -> str:
        """`body_with` takes the rule's own name, and adds no other rule."""
        return self.add(body_with(f"rule_{len(self.lines)}"))

    def literal(self, text: str) -> str:
        tokens = ((part, self._marker_token(part)) for part in split_at_markers(text))
        return " ".join(quoted(part) if token is None else f"<[{token}]>" for part, token in tokens)

    def up_to(self, before: str, *markers: str) -> str:
        """`before`, and then the first of the markers to come, as a token or spelled out."""
        spelled = self.add(f"{before} ({' | '.join(map(quoted, markers))})", "[lazy]")
        tokens = (token for token in map(self._marker_token, markers) if token is not None)
        return f"({' | '.join([spelled, *(f'{before} <[{token}]>' for token in tokens)])})"

    def through(self, before: str, text: str) -> str:
        """`before`, and then a text that ends it by beginning with a marker."""
        marker, *rest = split_at_markers(text)
        return f"{self.up_to(before, marker)} {self.literal(''.join(rest))}"
