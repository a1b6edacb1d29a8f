"""A call's arguments as Gemma writes them: like JSON, but with bare keys in alphabetical order, and
with a marker on both sides of a text, in which nothing is escaped.

Where a strict schema asks for more than this grammar can say, the value is written as JSON instead.
"""

import re

from moe_jax.files import Json
from moe_jax.inference import schemas
from moe_jax.inference.grammar_rules import Rules, quoted
from moe_jax.inference.schemas import Function

_WORD = r'[^{}\[\],:"<]+'
_SCALARS = ("number", "integer", "boolean", "null")  # These are written as in JSON.
_MAX_DEPTH = 6  # Deeper schemas are not followed, which ends one that refers to itself.
_MAX_RULES = 2000


def _listed(opener: str, item: str, closer: str) -> str:
    return f'"{opener}" ({item} ("," {item})*)? "{closer}"'


def _free_object(value: str) -> str:
    return _listed("{", f'/{_WORD}/ ":" {value}', "}")


class _Grammar:
    def __init__(self, rules: Rules, marker: str, function: Function) -> None:
        self._rules = rules
        self._function = function
        self._quote = rules.literal(marker)
        self._any_text = rules.add(f"{self._quote} {rules.up_to('TEXT', marker)}")
        scalar = rules.add(schemas.json_rule({"type": ["number", "boolean", "null"]}, True))
        self._any_value = rules.add_recursive(
            lambda own: (
                f"{self._any_text} | {scalar} | {_listed('[', own, ']')} | {_free_object(own)}"
            )
        )
        self._last_rule = len(rules.lines) + _MAX_RULES

    def _says_all(self, schema: Json, *keys: str) -> bool:
        return not self._function.is_strict or schema.keys() <= {"type", *keys}

    def _text(self, schema: Json) -> str | None:
        choices = schema.get("enum")
        if choices is None:
            return self._any_text
        if not (choices and isinstance(choices, list) and all(isinstance(c, str) for c in choices)):
            return None
        texts = " | ".join(quoted(choice) for choice in choices if choice)
        return (
            f"{self._quote} ({texts}){'?' if '' in choices else ''} {self._quote}"
            if texts
            else None
        )

    def _object(self, schema: Json, depth: int) -> str:
        """From the last property backwards: what may follow another, and what may come first."""
        following = first = '""'
        for name in sorted(schema["properties"], key=str.lower, reverse=True):
            key = name if re.fullmatch(_WORD, name) and name == name.strip() else quoted(name)
            member = f"{quoted(key + ':')} {self.value(schema['properties'][name], depth + 1)}"
            is_required = name in schema.get("required", ())
            first = self._rules.add(
                f"{member} {following}" + ("" if is_required else f" | {first}")
            )
            following = self._rules.add(f'("," {member}){"" if is_required else "?"} {following}')
        return f'"{{" {first} "}}"'

    def _own_form(self, schema: Json, depth: int) -> str | None:
        kind = schema.get("type", "object" if "properties" in schema else "")
        if kind in _SCALARS or (not kind and schema.keys() & {"enum", "const"}):
            return None
        is_too_large = depth > _MAX_DEPTH or len(self._rules.lines) > self._last_rule
        target = schemas.resolved(schema, self._function)
        if target is not schema and not is_too_large:
            return self.value(target, depth + 1)
        if kind == "string" and self._says_all(schema, "enum"):
            return self._text(schema)
        if kind == "array" and self._says_all(schema, "items") and not is_too_large:
            return _listed("[", self.value(schema.get("items", {}), depth + 1), "]")
        is_listed = kind == "object" and schemas.is_property_list(schema)
        is_closed = is_listed and schema.get("additionalProperties", False) is False
        if is_closed and self._says_all(schema, *schemas.PROPERTY_LIST_KEYS) and not is_too_large:
            return self._object(schema, depth)
        if not self._says_all(schema):
            return None
        return _free_object(self._any_value) if kind == "object" else self._any_value

    def _as_json(self, schema: Json, depth: int) -> str:
        whole = schemas.with_definitions(schema, self._function) if depth else schema
        return self._rules.add(schemas.json_rule(whole, self._function.is_strict))

    def value(self, schema: Json | bool, depth: int = 0) -> str:
        if not isinstance(schema, dict):
            return self._any_value if schema else self._as_json({"allOf": [schema]}, depth)
        cases = schemas.alternatives(schema)
        forms = (self._own_form(case, depth) or self._as_json(case, depth) for case in cases)
        return self._rules.add(" | ".join(forms))


def grammar(rules: Rules, marker: str, function: Function) -> str:
    return _Grammar(rules, marker, function).value({"type": "object"} | function.parameters)


def as_json(text: str, marker: str) -> tuple[str, int] | None:
    """The arguments that a text begins with, and how long they are there. None if they go on."""
    quote = re.escape(marker)
    pattern = re.compile(
        rf'{quote}(?P<text>.*?){quote}|"(?:[^"\\]|\\.)*"|\s+|(?P<key>{_WORD})(?=:)|{_WORD}|[^"<]',
        re.DOTALL,
    )
    pieces = []
    depth = end = 0
    while found := pattern.match(text, end):
        end = found.end()
        pieces.append(quoted(found[found.lastgroup]) if found.lastgroup else found[0])
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if not depth:
            return "".join(pieces), end
    return None
