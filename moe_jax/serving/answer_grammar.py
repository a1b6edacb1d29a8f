"""What an answer may consist of, and the grammar that holds a model to that."""

import dataclasses
import json
from collections.abc import Callable

from moe_jax.data.chat_formats import HERMES, CallFormat, split_at_markers
from moe_jax.errors import require
from moe_jax.files import Json

# With free white space, a model could go on writing it for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_TEXT_KEYS = {"type", "enum", "title", "description", "default", "examples"}
_OPENS_AN_OBJECT = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}

ARGUMENT_START = "<parameter={}>\n"
ARGUMENT_END = "\n</parameter>\n"


@dataclasses.dataclass(frozen=True)
class Function:
    name: str
    parameters: Json
    is_strict: bool  # Whether its schema is refused if a grammar cannot enforce all of it.


@dataclasses.dataclass(frozen=True)
class AnswerShape:
    """Reasoning, and then text or JSON, or tool calls. The default is plain text.

    Attributes:
        reasoning: the tags around it, if the model may reason.
        is_reasoning: whether the prompt has already opened that tag.
        schema: of the content, if that must be JSON.
        functions: those that it may call.
        must_call: whether it must call one.
        is_parallel: whether it may make several calls.
    """

    reasoning: tuple[str, str] | None = None
    is_reasoning: bool = False
    schema: Json | None = None
    functions: tuple[Function, ...] = ()
    must_call: bool = False
    is_parallel: bool = True
    calls: CallFormat = HERMES

    @property
    def needs_grammar(self) -> bool:
        return bool(self.functions) or self.schema is not None

    @property
    def markers(self) -> set[str]:
        """What the parser must see, even where a marker is a special token."""
        texts = list(self.reasoning or ())
        if self.functions:
            calls = self.calls
            texts += [*calls.openers, calls.before_arguments, calls.after_arguments]
        return {part for text in texts for part in split_at_markers(text)}


def is_plain_text(schema: object) -> bool:
    """Whether a tagged argument of this schema is written as it is, and not as JSON."""
    is_string = isinstance(schema, dict) and schema.get("type") == "string"
    return is_string and isinstance(schema, dict) and schema.keys() <= _PLAIN_TEXT_KEYS


def _closed(schema: Json) -> Json:
    """A model should not invent properties, even though a schema allows that by default."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    is_complete = all(isinstance(name, str) and name in properties for name in required)
    if not is_complete or schema.keys() & _OPENS_AN_OBJECT:
        return schema
    return {"additionalProperties": False} | schema


def _json(schema: Json, is_strict: bool) -> str:
    options = _STYLE | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps(_closed(schema) | {'x-guidance': options})}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Writer:
    """Collects the rules of a grammar in llguidance's dialect of Lark."""

    def __init__(self, shape: AnswerShape, marker_token: Callable[[str], int | None]) -> None:
        self._shape = shape
        self._marker_token = marker_token
        self.rules = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{0,4}/"]

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        tokens = ((part, self._marker_token(part)) for part in split_at_markers(text))
        return " ".join(
            _quoted(part) if token is None else f"<[{token}]>" for part, token in tokens
        )

    def _up_to(self, before: str, *markers: str) -> str:
        """`before`, and then the first of the markers to come, as a token or spelled out."""
        spelled = self._rule(f"{before} ({' | '.join(map(_quoted, markers))})", "[lazy]")
        tokens = (token for token in map(self._marker_token, markers) if token is not None)
        return f"({' | '.join([spelled, *(f'{before} <[{token}]>' for token in tokens)])})"

    def _tagged_value(self, schema: Json, function: Function) -> str:
        if not is_plain_text(schema):
            root = function.parameters
            shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
            value = self._rule(_json(shared | schema, function.is_strict))
            return f"{value} {_quoted(ARGUMENT_END)}"
        if "enum" not in schema:
            return self._rule(f"TEXT {_quoted(ARGUMENT_END)}", "[lazy]")
        choices = schema["enum"]
        are_texts = isinstance(choices, list) and all(isinstance(item, str) for item in choices)
        require(choices and are_texts, f"{function.name} has a string whose enum is not of strings")
        return f"({' | '.join(_quoted(choice + ARGUMENT_END) for choice in choices)})"

    def _tagged_arguments(self, function: Function) -> str:
        schema = function.parameters
        properties = schema.get("properties", {})
        is_listed = "additionalProperties" in _closed({"properties": {}} | schema)
        require(
            is_listed and all(isinstance(own, dict) for own in properties.values()),
            f"for this model, the parameters of {function.name} must be a plain list of properties",
        )
        parts = []
        for name, own in properties.items():
            part = f"({_quoted(ARGUMENT_START.format(name))} {self._tagged_value(own, function)})"
            parts.append(part if name in schema.get("required", ()) else f"{part}?")
        return " ".join(parts)

    def _head(self, function: Function) -> str:
        calls = self._shape.calls
        return calls.before_name + function.name + calls.before_arguments

    def _call(self, function: Function) -> str:
        calls = self._shape.calls
        if calls.has_tagged_arguments:
            arguments = self._tagged_arguments(function)
        else:
            arguments = self._rule(_json(function.parameters, function.is_strict))
        head = self._literal(self._head(function))
        return self._rule(f"{head} {arguments} {self._literal(calls.after_arguments)}")

    def _calls(self) -> str:
        """All that comes after the opener."""
        calls = self._shape.calls
        call = self._rule(" | ".join(map(self._call, self._shape.functions)))
        more = ""
        if self._shape.is_parallel and calls.separator:
            more = f"({self._literal(calls.separator)} {call})*"
        start = f'" "? {self._literal(calls.start)}' if calls.start else ""
        return f"{start} {call} {more} {self._literal(calls.end)}"

    def _answer(self) -> str:
        shape = self._shape
        content = "TEXT" if shape.schema is None else self._rule(_json(shape.schema, True))
        if not shape.functions:
            return content
        is_free = shape.schema is None and not shape.must_call
        if not shape.calls.openers:
            opening = ""
            if is_free:
                heads = " | ".join(_quoted(self._head(function)) for function in shape.functions)
                self.rules.append(f"NO_CALL: TEXT & ~(SPACE ({heads}) TEXT)")
                content = "NO_CALL"
        elif is_free:
            opening = self._up_to("TEXT", *shape.calls.openers)
        else:
            opening = self._literal(shape.calls.openers[0])
        calls = f"{opening} {self._calls()}"
        return calls if shape.must_call else f"{content} | {calls}"

    def write(self) -> None:
        answer = self._rule(self._answer())
        if not self._shape.reasoning:
            self.rules.append(f"start: {answer}")
            return
        opener, closer = self._shape.reasoning
        thought = f"{self._up_to('TEXT', closer)} SPACE"
        if not self._shape.is_reasoning:
            thought = f"({self._up_to('SPACE', opener)} {thought})?"
        self.rules.append(f"start: {thought} {answer}")


def answer_grammar(shape: AnswerShape, marker_token: Callable[[str], int | None]) -> str:
    writer = _Writer(shape, marker_token)
    writer.write()
    return "\n".join(writer.rules)
