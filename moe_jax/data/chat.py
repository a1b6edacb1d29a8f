"""A conversation, and what has to change in it to suit a model's chat template."""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from moe_jax.data.chat_formats import ChatFormat
from moe_jax.errors import require
from moe_jax.files import Json
from moe_jax.trees import PyTree

MAX_MESSAGES = 10_000

_TOOL_INSTRUCTIONS = """\
You can call these functions:
{functions}

To call one, write its name and its arguments like this:
{example}"""


class Chat(NamedTuple):
    """Messages and tools as transformers takes them, and any variables for the template."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    variables: Mapping[str, object] = MappingProxyType({})

    def with_texts(self, change: Callable[[str], str]) -> Chat:
        """With every text in it changed, keys included."""

        def changed(value: PyTree) -> PyTree:
            if isinstance(value, Mapping):
                return {changed(key): changed(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(changed, value))
            return change(value) if isinstance(value, str) else value

        return Chat(*map(changed, self))


def template_message(
    role: str,
    content: str,
    *,
    name: str,
    tool_calls: list[Json],
    tool_call_id: str,
    reasoning: str,
) -> Json:
    """A message as templates get it, in serving and in training alike."""
    optional = {
        "name": name,
        "tool_calls": tool_calls,
        "tool_call_id": tool_call_id,
        "reasoning_content": reasoning,
    }
    message = {"role": role.replace("developer", "system"), "content": content}
    return message | {key: value for key, value in optional.items() if value}


def called_function(call_id: str, name: str, arguments: Json | str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def template_tool(name: str, description: str, parameters: Json | None) -> Json:
    parameters = {"type": "object", "properties": {}} if parameters is None else parameters
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _with_short_ids(message: Json, length: int) -> Json:
    def short(name: str) -> str:
        return hashlib.sha256(name.encode()).hexdigest()[:length]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if "tool_calls" in message:
        calls = [call | {"id": short(call.get("id", ""))} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    return message


def _for_harmony(message: Json) -> Json:
    """Its template has another name for reasoning, and would drop all calls but the first."""
    calls = message.get("tool_calls", ())
    require(len(calls) <= 1, "this model takes one tool call in a message")
    if calls and message.get("reasoning_content"):
        message = _with_text_as_reasoning(message)  # It takes only one of the two beside a call.
        return message | {"thinking": message["reasoning_content"]}
    return message


def _with_text_defaults(tool: Json) -> Json:
    """Harmony's template takes the default of an enum to be a text."""
    parameters = tool["function"].get("parameters") or {}
    properties = parameters.get("properties")
    if not isinstance(properties, dict):
        return tool

    def changed(own: PyTree) -> PyTree:
        has_choices = isinstance(own, dict) and own.keys() & {"enum", "oneOf"}
        if not has_choices or isinstance(own.get("default", ""), str):
            return own
        return own | {"default": json.dumps(own["default"])}

    parameters = parameters | {"properties": {k: changed(own) for k, own in properties.items()}}
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _with_text_as_reasoning(message: Json) -> Json:
    """Gemma's template would put the text beside a call after its result, and end the turn."""
    if not (message.get("tool_calls") and message["content"]):
        return message
    thoughts = filter(None, (message.get("reasoning_content"), message["content"]))
    return message | {"content": "", "reasoning_content": "\n".join(thoughts)}


def _with_whole_arguments(message: Json) -> Json:
    """A template that writes each argument by itself fails on a call that was cut short."""

    def whole(call: Json) -> Json:
        is_whole = isinstance(call["function"].get("arguments"), Mapping)
        return call if is_whole else call | {"function": call["function"] | {"arguments": {}}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(whole, calls))} if calls else message


def _with_calls_as_text(message: Json, form: ChatFormat) -> Json:
    if not message.get("tool_calls"):
        return message
    calls = form.calls.written([call["function"] for call in message["tool_calls"]])
    return {"role": message["role"], "content": message["content"] + calls}


def _as_users_words(message: Json) -> str:
    text = message["content"]
    return f"<tool_response>\n{text}\n</tool_response>" if message["role"] == "tool" else text


def _with_results_from_the_user(messages: list[Json]) -> list[Json]:
    """Results and the user's next words become one message, since turns may have to alternate."""
    changed = []
    for _, group in itertools.groupby(messages, lambda m: m["role"] in ("tool", "user")):
        turn = list(group)
        if any(message["role"] == "tool" for message in turn):
            changed.append({"role": "user", "content": "\n".join(map(_as_users_words, turn))})
        else:
            changed += turn
    return changed


def _with_instructions(messages: list[Json], tools: Sequence[Json], form: ChatFormat) -> list[Json]:
    """In the first message, since not every template takes a system message."""
    instructions = _TOOL_INSTRUCTIONS.format(
        functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=form.calls.written([{"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}]),
    )
    first, *others = messages
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *others]


def adapted(chat: Chat, form: ChatFormat) -> Chat:
    """Writes into the messages whatever the template would drop of tools, calls and results."""
    require(
        all(isinstance(m.get(key), str) for m in chat.messages for key in ("role", "content")),
        "each message needs a role and a content, both strings",
    )
    messages = list(chat.messages)
    if form.calls.id_length:
        messages = [_with_short_ids(message, form.calls.id_length) for message in messages]
    if form.headers:
        messages = list(map(_for_harmony, messages))
        chat = chat._replace(tools=list(map(_with_text_defaults, chat.tools)))
    if form.calls.quote:
        messages = list(map(_with_text_as_reasoning, messages))
    if form.calls.quote or form.calls.tags:
        messages = list(map(_with_whole_arguments, messages))
    if not form.writes_calls:
        messages = [_with_calls_as_text(message, form) for message in messages]
    if form.has_tools:
        return chat._replace(messages=messages)
    messages = _with_results_from_the_user(messages)
    if chat.tools:
        messages = _with_instructions(messages, chat.tools, form)
    return Chat(messages, (), chat.variables)
