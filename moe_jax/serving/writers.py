"""An answer in the making, and how it is written as JSON or as server-sent events."""

import abc
import json
import math
import secrets
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

from moe_jax.files import Json
from moe_jax.inference.answer_parser import Part
from moe_jax.serving.logprobs import Aligned


class Head(NamedTuple):
    model: str
    created: int


class Usage(NamedTuple):
    """In tokens."""

    prompt: int
    cached: int  # Of the prompt's.
    completion: int
    reasoning: int  # Of the completion's.


class Delta(NamedTuple):
    """What is sent of one choice at a time: all of it, or one event's part."""

    choice: int
    parts: list[Part]
    tokens: list[Aligned]  # Only if log-probabilities are wanted.
    is_first: bool
    finish_reason: str | None
    extras: Json  # Our own fields of a choice.

    def text(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def finite(log_prob: float | None) -> float | None:
    return -9999.0 if log_prob == -math.inf else log_prob  # As OpenAI writes it.


def event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


class Writer(abc.ABC):
    """Writes one answer in the format of one endpoint."""

    @abc.abstractmethod
    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        """From one delta for each choice."""

    @abc.abstractmethod
    def events(self, delta: Delta, usage: Usage) -> Iterable[str]: ...

    @abc.abstractmethod
    def last_events(self, usage: Usage, error: Json | None) -> Iterable[str]: ...


class ChoicesWriter(Writer):
    """Writes the answers that are a list of choices: completions and chat completions."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, head: Head, ends_with_usage: bool, always_has_usage: bool) -> None:
        self._head = {"id": new_id(self.id_prefix), **head._asdict()}
        self._ends_with_usage = ends_with_usage
        self._always_has_usage = always_has_usage

    @abc.abstractmethod
    def content(self, delta: Delta, streams: bool) -> Json:
        """The fields of a choice that have its text and its logprobs."""

    def _body(self, deltas: list[Delta], usage: Usage | None, streams: bool) -> Json:
        choices = [
            {"index": delta.choice, "finish_reason": delta.finish_reason}
            | self.content(delta, streams)
            | delta.extras
            for delta in deltas
        ]
        kind = self.chunk_object if streams else self.whole_object
        body = self._head | {"object": kind, "choices": choices}
        if usage:
            body["usage"] = {
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.completion,
                "total_tokens": usage.prompt + usage.completion,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            }
        return body

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        return self._body(deltas, usage, streams=False)

    def events(self, delta: Delta, usage: Usage) -> Iterator[str]:
        yield event(self._body([delta], usage if self._always_has_usage else None, streams=True))

    def last_events(self, usage: Usage, error: Json | None) -> Iterator[str]:
        if error:
            yield event(error)
        elif self._ends_with_usage:
            yield event(self._body([], usage, streams=True))
        yield "data: [DONE]\n\n"
