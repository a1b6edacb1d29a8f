"""What the grammars need to know of a JSON schema."""

import dataclasses
import json
from collections.abc import Iterator

from moe_jax.errors import require
from moe_jax.files import Json

# A model that may not indent goes astray, and one with no limit may indent for ever.
_STYLE = {"whitespace_pattern": r"[ \t\n]{1,40}"}
_LARGEST_EXACT_INTEGER = 2**53  # llguidance holds numbers as doubles.
_REMARKS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}
PROPERTY_LIST_KEYS = {
    *("type", "properties", "required", "additionalProperties", "$defs", "definitions"),
    *_REMARKS,
}
_OPENS_AN_OBJECT = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


@dataclasses.dataclass(frozen=True)
class Function:
    name: str
    parameters: Json
    is_strict: bool  # Whether its schema is refused if a grammar cannot enforce all of it.


def alternatives(schema: Json) -> list[Json]:
    """The plain cases of a schema that is a union and nothing more. Otherwise, just itself."""
    rules = {key: value for key, value in schema.items() if key not in _REMARKS}
    if isinstance(kinds := rules.get("type"), list):
        return [rules | {"type": kind} for kind in kinds]
    choices = rules.get("enum")
    if isinstance(choices, list) and choices and all(isinstance(own, str) for own in choices):
        rules.setdefault("type", "string")
    cases = rules.get("anyOf")
    is_union = len(rules) == 1 and isinstance(cases, list)
    if is_union and cases and all(isinstance(case, dict) for case in cases):
        return [plain for case in cases for plain in alternatives(case)]
    return [rules]


def allows_every(schema: Json, kind: str) -> bool:
    """Whether it has a case that is just this type, with no further rule."""
    return {"type": kind} in alternatives(schema)


def plain_text(schema: Json, is_strict: bool) -> Json | None:
    """The rules of a tagged argument that is text without quotes. None if it is JSON."""
    cases = [case for case in alternatives(schema) if case != {"type": "null"}]
    if len(cases) != 1 or cases[0].get("type") != "string":
        return None
    return cases[0] if not is_strict or cases[0].keys() <= {"type", "enum"} else None


def walk(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Every plain value in some JSON, with the key that it is under."""
    if isinstance(value, dict):
        for own_key, item in value.items():
            yield from walk(item, key if key in ("const", "enum") else own_key)
    elif isinstance(value, list):
        for item in value:
            yield from walk(item, key)
    else:
        yield key, value


def is_property_list(schema: Json) -> bool:
    """Whether it names every property that an object may need."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    is_complete = all(isinstance(name, str) and name in properties for name in required)
    return is_complete and not schema.keys() & _OPENS_AN_OBJECT


def _closed(schema: Json) -> Json:
    """A model should not invent properties, even though a schema allows that by default."""
    return {"additionalProperties": False} | schema if is_property_list(schema) else schema


def json_rule(schema: Json, is_strict: bool) -> str:
    for key, value in walk(schema):
        if key in ("const", "enum") and isinstance(value, int):
            is_exact = abs(value) <= _LARGEST_EXACT_INTEGER
            require(is_exact, f"a schema's {key} has an integer over 2⁵³; make it a string")
    options = _STYLE | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps(_closed(schema) | {'x-guidance': options})}"


def required_first(schema: Json) -> Json:
    """Arguments come in a fixed order, and a model that begins with a required one must not have
    passed the optional ones by."""
    if not is_property_list(schema):
        return schema
    properties = schema["properties"]
    required = {name: own for name, own in properties.items() if name in schema.get("required", ())}
    return schema | {"properties": required | properties}


def resolved(schema: Json, function: Function) -> Json:
    """What a schema refers to, if it is just a `$ref` to a definition. Otherwise itself."""
    cases = alternatives(schema)
    if len(cases) != 1 or cases[0].keys() != {"$ref"}:
        return schema
    kind, _, name = str(cases[0]["$ref"]).removeprefix("#/").partition("/")
    definitions = function.parameters.get(kind)
    found = definitions.get(name) if isinstance(definitions, dict) else None
    return found if isinstance(found, dict) else schema


def with_definitions(schema: Json, function: Function) -> Json:
    """A part of a function's parameters, as a schema of its own."""
    for key, target in walk(schema):
        is_shared = key != "$ref" or str(target).startswith(("#/$defs/", "#/definitions/"))
        require(is_shared, f"for this model, each $ref of {function.name} must be to $defs")
    root = function.parameters
    return {key: root[key] for key in ("$defs", "definitions") if key in root} | schema
