"""Takes an answer's text apart as it comes: into reasoning, content and tool calls."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from transformers.utils.chat_parsing.response_parser import ResponseParser

from moe_jax.data.chat_formats import Tags
from moe_jax.files import Json
from moe_jax.inference import bare_arguments, tagged_arguments
from moe_jax.inference.answer_grammar import AnswerShape

_SPACE = r"[ \n]{0,4}"
_JSON_SIGNS = re.compile(r'\\.?|["{}]', re.DOTALL)


class Part(NamedTuple):
    """More of an answer. A "call" begins one and has its name, and its "arguments" follow."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class _Splitter:
    """Separates the text of one region, between two patterns, from the text outside it."""

    def __init__(self, patterns: Json, already: str = "") -> None:
        fields = {"inside": patterns | {"content": "text"}, "outside": {"content": "text"}}
        self._parser = ResponseParser({"start_anchor": "\0", "fields": fields}, prefix="")
        self._parser.feed(already)

    def split(self, text: str, is_last: bool) -> tuple[str, str]:
        events = self._parser.feed(text)
        if is_last:
            events += self._parser.finalize()[1]
        inside, outside = (
            "".join(event.get("text", "") for event in events if event["field"] == field)
            for field in ("inside", "outside")
        )
        return inside, outside


class _Calls:
    """Reads what follows the opener. The grammar has made sure that it is well formed."""

    def __init__(self, shape: AnswerShape) -> None:
        self._format = shape.calls
        self._functions = {function.name: function for function in shape.functions}
        before = re.escape(self._format.before_name.removeprefix("{"))
        afters = map(re.escape, (self._format.before_arguments, *self._format.variants))
        after = "|".join(afters) or "(?=[<{])"
        self._head = re.compile(rf"{before}([\w.:/-]+)(?:{after})")
        self._text = ""  # That is not yet read.
        self._name: str | None = None  # Of the call whose arguments are being read.
        self._depth = 0
        self._is_in_string = False
        self._has_argument = False  # Of a call whose arguments are tagged.
        self.are_whole = False  # Whether there is a call, and none is unfinished.

    def _take(self, length: int) -> str:
        taken = self._text[:length]
        self._text = self._text[length:]
        return taken

    def _json_arguments(self) -> Iterator[str]:
        for sign in _JSON_SIGNS.finditer(self._text):
            if sign[0] == "\\":  # The character that it escapes is still to come.
                yield self._take(sign.start())
                return
            if sign[0] == '"':
                self._is_in_string = not self._is_in_string
            elif not self._is_in_string:
                self._depth += 1 if sign[0] == "{" else -1
            if not self._depth:
                self._name = None
                yield self._take(sign.end())
                return
        yield self._take(len(self._text))

    def _bare_arguments(self, quote: str) -> Iterator[str]:
        """As JSON, once all are complete."""
        if found := bare_arguments.as_json(self._text, quote):
            arguments, length = found
            self._take(length)
            self._name = None
            yield arguments

    def _tagged_arguments(self, name: str, tags: Tags) -> Iterator[str]:
        """As JSON, each argument once it is complete."""
        while not self._text.startswith("</"):
            found = tagged_arguments.first_argument(self._text, tags, self._functions[name])
            if not found:
                return
            member, length = found
            self._take(length)
            yield (", " if self._has_argument else "{") + member
            self._has_argument = True
        yield "}" if self._has_argument else "{}"
        self._has_argument = False
        self._name = None

    def add(self, text: str) -> Iterator[Part]:
        self._text += text
        while True:
            if self._name is None:
                head = self._head.search(self._text)
                if not head:
                    return
                self._take(head.end())
                self._name = head[1]
                yield Part("call", head[1])
            if self._format.tags:
                arguments = self._tagged_arguments(self._name, self._format.tags)
            elif self._format.quote:
                arguments = self._bare_arguments(self._format.quote)
            else:
                arguments = self._json_arguments()
            yield Part("arguments", "".join(arguments))
            self.are_whole = self._name is None
            if not self.are_whole:
                return


def _opener_pattern(shape: AnswerShape) -> str:
    calls = shape.calls
    if not calls.openers:  # A JSON answer is a call if it begins as one does.
        names = "|".join(re.escape(function.name) for function in shape.functions)
        before = re.escape(calls.before_name.removeprefix("{"))
        return rf"\A{_SPACE}\{{(?={before}(?:{names}){re.escape(calls.before_arguments)})"
    # A string in JSON may spell an opener out.
    anchor = "" if shape.schema is None and not shape.headers else r"\A"
    return rf"{anchor}{_SPACE}(?:{'|'.join(map(re.escape, calls.openers))})"


class AnswerParser:
    """Follows one choice. It holds text back while that may turn out to be a marker."""

    def __init__(self, shape: AnswerShape) -> None:
        self._reasoning = None
        if shape.reasoning:
            opener, closer = shape.reasoning
            closer += shape.headers.start if shape.headers else ""
            after = "" if shape.is_reasoning else _SPACE  # The prompt may end in mid-sentence.
            patterns = {
                "open_pattern": rf"\A{_SPACE}{re.escape(opener)}{after}",
                "close_pattern": rf"{_SPACE}{re.escape(closer)}{_SPACE}",
            }
            self._reasoning = _Splitter(patterns, opener if shape.is_reasoning else "")
        self._opener = None
        if shape.functions:
            self._opener = _Splitter({"open_pattern": _opener_pattern(shape)})
        self._header = None
        if shape.headers:
            self._header = _Splitter({"open_pattern": rf"\A{shape.headers.pattern}"})
        self._calls = _Calls(shape)

    @property
    def has_whole_calls(self) -> bool:
        return self._calls.are_whole

    def add(self, text: str, is_last: bool) -> list[Part]:
        reasoning = calls = ""
        if self._reasoning:
            reasoning, text = self._reasoning.split(text, is_last)
        if self._opener:
            calls, text = self._opener.split(text, is_last)
        if self._header:
            text = "".join(self._header.split(text, is_last))
        parts = [Part("reasoning", reasoning), Part("content", text), *self._calls.add(calls)]
        return [part for part in parts if part.text]
