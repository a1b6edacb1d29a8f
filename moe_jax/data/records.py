"""What a record holds: a text, or a conversation."""

import functools
import logging
from collections.abc import Collection, Mapping

from moe_jax.data.conversations import Conversation, chat_fields, read_conversation
from moe_jax.data.documents import Document, as_document
from moe_jax.errors import InputError
from moe_jax.trees import PyTree

log = logging.getLogger(__name__)

type Entry = Document | Conversation


@functools.cache
def _say_text_comes_first(field: str) -> None:
    log.warning(
        "Records have both a conversation and the field %r, and are read as that text. "
        "Set text_field to '' to read the conversations",
        field,
    )


def _named(names: Collection[str], field: str) -> list[str]:
    """In any letter case."""
    if not field:
        return []
    return [field] if field in names else [name for name in names if name.lower() == field.lower()]


def fields_to_read(names: Collection[str], field: str, where: object) -> list[str]:
    """The text's `field` and any that make a conversation. Refuses a record that has neither."""
    own = _named(names, field)
    others = [name for name in chat_fields(names) if name not in own]
    if len(own) > 1 or not (own or others):
        shown = [name[:40] for name in list(names)[:10]]
        raise InputError(
            f"{where} has no field {field!r} (data.text_field) and no conversation; "
            f"it has {shown}. A conversation needs `messages`, or `prompt` and `completion`. "
            "For plain text name another field, or leave the file out with data.exclude"
        )
    return own + others


def as_entry(record: Mapping[str, object], field: str, where: str) -> Entry:
    """If its `field` has a list, those are its messages."""
    if len(record) == 1 and isinstance(record.get(field), str):  # The common case, and a quick one.
        return as_document(record[field], where)
    first = fields_to_read(record, field, where)[0]
    if first.lower() != field.lower():
        return read_conversation(record, where)
    value = record[first]
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return read_conversation({**record, "messages": value}, where)
    if chat_fields(record):
        _say_text_comes_first(field)
    return as_document(value, where)


def without_nulls(value: PyTree) -> PyTree:
    """Arrow gives each object every key that any in its column has, with null for the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def arrow_entry(row: Mapping[str, object], field: str, where: str) -> Entry:
    return as_entry({name: without_nulls(value) for name, value in row.items()}, field, where)
