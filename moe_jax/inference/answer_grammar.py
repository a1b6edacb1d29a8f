"""What an answer may consist of, and the grammar that holds a model to that."""

import dataclasses
import json
from collections.abc import Callable, Iterator

from moe_jax.data import Tokenizer
from moe_jax.data.chat_formats import HERMES, CallFormat, split_at_markers
from moe_jax.errors import require
from moe_jax.files import Json

# A model that may not indent goes astray, and one with no limit may indent for ever.
_STYLE = {"whitespace_pattern": r"[ \t\n]{1,40}"}
_LARGEST_EXACT_INTEGER = 2**53  # llguidance holds numbers as doubles.
_REMARKS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}
_PROPERTY_LIST_KEYS = {
    *("type", "properties", "required", "additionalProperties", "$defs", "definitions"),
    *_REMARKS,
}
_OPENS_AN_OBJECT = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}

ARGUMENT_START = "<parameter={}>\n"
ARGUMENT_END = "\n</parameter>\n"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # As tagged values are written.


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

    @classmethod
    def of_chat(cls, tokenizer: Tokenizer, prompt: list[int], has_tools: bool) -> AnswerShape:
        """Free text, with the reasoning and the format of calls that the template has."""
        assert tokenizer.chat_template
        form = tokenizer.chat_template.format(has_tools)
        ending = b"".join(map(tokenizer.token_bytes, prompt[-12:])).rstrip()
        # A template may open the reasoning for the model, or open and close it to rule it out.
        if not form.reasoning or ending.endswith(form.reasoning[1].encode()):
            return cls(calls=form.calls)
        return cls(form.reasoning, ending.endswith(form.reasoning[0].encode()), calls=form.calls)

    @property
    def needs_grammar(self) -> bool:
        return bool(self.functions) or self.schema is not None

    def shown_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """The special tokens that are markers, whose names the parser must see."""
        texts = list(self.reasoning or ())
        if self.functions:
            calls = self.calls
            texts += [*calls.openers, calls.before_arguments, calls.after_arguments]
        markers = {part for text in texts for part in split_at_markers(text)}
        return frozenset(i for i, name in tokenizer.special_names.items() if name in markers)


def _alternatives(schema: Json) -> list[Json]:
    """The plain cases of a schema that is a union and nothing more. Otherwise, just itself."""
    rules = {key: value for key, value in schema.items() if key not in _REMARKS}
    if isinstance(kinds := rules.get("type"), list):
        return [rules | {"type": kind} for kind in kinds]
    cases = rules.get("anyOf")
    is_union = len(rules) == 1 and isinstance(cases, list)
    if is_union and cases and all(isinstance(case, dict) for case in cases):
        return [plain for case in cases for plain in _alternatives(case)]
    return [rules]


def allows_every(schema: Json, kind: str) -> bool:
    """Whether it has a case that is just this type, with no further rule."""
    return {"type": kind} in _alternatives(schema)


def plain_text(schema: Json, is_strict: bool) -> Json | None:
    """The rules of a tagged argument that is text without quotes. None if it is JSON."""
    cases = [case for case in _alternatives(schema) if case != {"type": "null"}]
    if len(cases) != 1 or cases[0].get("type") != "string":
        return None
    return cases[0] if not is_strict or cases[0].keys() <= {"type", "enum"} else None


def _walk(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Every plain value in some JSON, with the key that it is under."""
    if isinstance(value, dict):
        for own_key, item in value.items():
            yield from _walk(item, key if key in ("const", "enum") else own_key)
    elif isinstance(value, list):
        for item in value:
            yield from _walk(item, key)
    else:
        yield key, value


def _is_property_list(schema: Json) -> bool:
    """Whether it names every property that an object may need."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    is_complete = all(isinstance(name, str) and name in properties for name in required)
    return is_complete and not schema.keys() & _OPENS_AN_OBJECT


def _closed(schema: Json) -> Json:
    """A model should not invent properties, even though a schema allows that by default."""
    return {"additionalProperties": False} | schema if _is_property_list(schema) else schema


def _json(schema: Json, is_strict: bool) -> str:
    for key, value in _walk(schema):
        if key in ("const", "enum") and isinstance(value, int):
            is_exact = abs(value) <= _LARGEST_EXACT_INTEGER
            require(is_exact, f"a schema's {key} has an integer over 2⁵³; make it a string")
    options = _STYLE | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps(_closed(schema) | {'x-guidance': options})}"


def _required_first(schema: Json) -> Json:
    """Arguments come in a fixed order, and a model that begins with a required one must not have
    passed the optional ones by."""
    if not _is_property_list(schema):
        return schema
    properties = schema["properties"]
    required = {name: own for name, own in properties.items() if name in schema.get("required", ())}
    return schema | {"properties": required | properties}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _GrammarBuilder:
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
        text = plain_text(schema, function.is_strict)
        words = ["None"] if allows_every(schema, "null") else []
        if text is None:
            for key, target in _walk(schema):
                is_shared = key != "$ref" or str(target).startswith(("#/$defs/", "#/definitions/"))
                require(is_shared, f"for this model, each $ref of {function.name} must be to $defs")
            root = function.parameters
            shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
            value = self._rule(_json(shared | schema, function.is_strict))
            words += ["True", "False"] if allows_every(schema, "boolean") else []
            return f"({' | '.join([value, *map(_quoted, words)])}) {_quoted(ARGUMENT_END)}"
        if "enum" not in text:
            return self._rule(f"TEXT {_quoted(ARGUMENT_END)}", "[lazy]")
        choices = text["enum"]
        are_texts = isinstance(choices, list) and all(isinstance(item, str) for item in choices)
        require(choices and are_texts, f"{function.name} has a string whose enum is not of strings")
        return f"({' | '.join(_quoted(choice + ARGUMENT_END) for choice in [*choices, *words])})"

    def _tagged_arguments(self, function: Function) -> str:
        schema = _required_first(function.parameters)
        properties = schema.get("properties", {})
        is_free_form = not properties and schema.get("additionalProperties", False) is not False
        has_other_rules = function.is_strict and schema.keys() - _PROPERTY_LIST_KEYS
        is_listed = _is_property_list({"properties": {}} | schema) and not has_other_rules
        require(
            is_listed
            and not is_free_form
            and all(isinstance(own, dict) for own in properties.values()),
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
            arguments = self._rule(_json(_required_first(function.parameters), function.is_strict))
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
        else:
            opening = self._up_to("TEXT" if is_free else "SPACE", *shape.calls.openers)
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
    builder = _GrammarBuilder(shape, marker_token)
    builder.write()
    return "\n".join(builder.rules)
