"""A call's arguments, each in tags of its own. A text has no quotes, and all else is JSON."""

import json

from moe_jax.data.chat_formats import Tags
from moe_jax.errors import require
from moe_jax.files import Json
from moe_jax.inference import schemas
from moe_jax.inference.grammar_rules import Rules, quoted
from moe_jax.inference.schemas import Function, allows_every, plain_text

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _is_untyped(schema: Json) -> bool:
    return schemas.alternatives(schema) == [{}]


def _json_or_text(value: str) -> str:
    try:
        return json.dumps(json.loads(value), ensure_ascii=False, allow_nan=False)
    except ValueError, RecursionError:
        return quoted(value)


def _value(rules: Rules, tags: Tags, schema: Json, function: Function) -> str:
    """With its closing tag."""
    schema = schemas.resolved(schema, function)
    if _is_untyped(schema):
        return rules.up_to("TEXT", tags.end)
    text = plain_text(schema, function.is_strict)
    words = ["None"] if allows_every(schema, "null") else []
    if text is None:
        whole = schemas.with_definitions(schema, function)
        value = rules.add(schemas.json_rule(whole, function.is_strict))
        words += ["True", "False"] if allows_every(schema, "boolean") else []
        return f"({' | '.join([value, *map(quoted, words)])}) {rules.literal(tags.end)}"
    if "enum" not in text:
        return rules.up_to("TEXT", tags.end)
    choices = text["enum"]
    are_texts = isinstance(choices, list) and all(isinstance(item, str) for item in choices)
    require(choices and are_texts, f"{function.name} has a string whose enum is not of strings")
    return f"({' | '.join(rules.literal(choice + tags.end) for choice in [*choices, *words])})"


def grammar(rules: Rules, tags: Tags, function: Function) -> str:
    schema = schemas.required_first(function.parameters)
    properties = schema.get("properties", {})
    is_free_form = not properties and schema.get("additionalProperties", False) is not False
    has_other_rules = function.is_strict and schema.keys() - schemas.PROPERTY_LIST_KEYS
    is_listed = schemas.is_property_list({"properties": {}} | schema) and not has_other_rules
    require(
        is_listed
        and not is_free_form
        and all(isinstance(own, dict) for own in properties.values()),
        f"for this model, the parameters of {function.name} must be a plain list of properties",
    )
    parts = []
    for name, own in properties.items():
        value = _value(rules, tags, own, function)
        part = f"({rules.literal(tags.start.format(name))} {value} {rules.literal(tags.after)})"
        parts.append(part if name in schema.get("required", ()) else f"{part}?")
    return " ".join(parts)


def first_argument(text: str, tags: Tags, function: Function) -> tuple[str, int] | None:
    """The one that a text begins with, as a member of a JSON object, and how long it is there."""
    for key, given in function.parameters.get("properties", {}).items():
        start = tags.start.format(key)
        end = text.find(tags.end + tags.after, len(start)) if text.startswith(start) else -1
        if end < 0:
            continue
        value = text[len(start) : end]
        schema = schemas.resolved(given, function)
        is_null = value in ("None", "null") and allows_every(schema, "null")
        if plain_text(schema, function.is_strict) and not is_null:
            value = quoted(value)
        elif _is_untyped(schema):
            value = _json_or_text(_PYTHON_WORDS.get(value, value))
        else:
            value = _PYTHON_WORDS.get(value, value)
        return f"{quoted(key)}: {value}", end + len(tags.end + tags.after)
    return None
