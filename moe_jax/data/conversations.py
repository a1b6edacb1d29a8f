"""Reads a conversation from a record: `messages`, ShareGPT, prompt and completion, or Alpaca."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Mapping

from moe_jax.data.chat import MAX_MESSAGES, Chat, called_function, template_message, template_tool
from moe_jax.errors import InputError, require
from moe_jax.files import Json
from moe_jax.trees import PyTree

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_OTHER_FIELDS = (
    *("prompt", "completion", "instruction", "input", "output", "response", "history"),
    *("context", "system", "tools", "functions", "chat_template_kwargs"),
)
_MAX_DEPTH = 64
_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}


@dataclasses.dataclass(frozen=True)
class Conversation:
    """A chat to learn from, as a server would hand it to the template.

    Attributes:
        answers: the numbers of the messages that are learned.
        where: its place in its file, for errors.
        is_pair: whether it was a plain prompt and completion, which can do without a template.
    """

    chat: Chat
    answers: tuple[int, ...]
    where: str
    is_pair: bool = False

    @property
    def text(self) -> str:
        """All of it as JSON, by which copies of it are known."""
        parts = self.chat.messages, self.chat.tools, self.chat.variables, self.answers
        return json.dumps(parts, ensure_ascii=False)


def chat_fields(names: Collection[str]) -> list[str]:
    """Those of a record's fields that a conversation is read from, if they make one."""
    own = {name.lower() for name in names}
    is_alpaca = "instruction" in own and own & {"output", "response"}
    is_pair = "prompt" in own and own & {"completion", "response"}
    if not (is_alpaca or is_pair or own & set(MESSAGE_FIELDS)):
        return []
    return [name for name in names if name.lower() in MESSAGE_FIELDS + _OTHER_FIELDS]


def spells_messages(value: object) -> bool:
    """Whether it is a list of messages that is written as text, as in a table's cell."""
    return isinstance(value, str) and _AS_MESSAGES.match(value) is not None


def _given(values: object, what: str) -> Json:
    """An object's fields in lower case, less those that are null."""
    if not isinstance(values, Mapping):
        raise InputError(f"{what} must be an object")
    return {key.lower(): value for key, value in values.items() if value is not None}


def _depth(value: PyTree) -> int:
    level = [value]
    depth = 0
    while level := [own for own in level if isinstance(own, dict | list)]:
        level = [item for own in level for item in (own.values() if isinstance(own, dict) else own)]
        depth += 1
    return depth


def _parsed(value: PyTree, what: str) -> PyTree:
    """A table has JSON as text, and so do some files for their tools."""
    try:
        value = json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError, RecursionError:
        raise InputError(f"{what} is not valid JSON, which has double quotes") from None
    require(_depth(value) <= _MAX_DEPTH, f"{what} is nested over {_MAX_DEPTH} deep")
    return value


def _list(value: PyTree, what: str) -> list:
    items = _parsed(value or [], what)
    require(isinstance(items, list), f"{what} must be a list")
    return items


def _text(value: object, what: str) -> str:
    if isinstance(value, list):
        parts = [_given(part, f"each part of {what}") for part in value]
        is_text = all(part.get("type") == "text" for part in parts)
        require(is_text, f"{what} must be text, since images and other media are not read")
        return "\n".join(_text(part.get("text"), what) for part in parts)
    if not isinstance(value, str):
        raise InputError(f"{what} must be a string, not {type(value).__name__}")
    return value


def _call(call: object) -> Json:
    own = _given(call, "each tool call")
    function = _given(own.get("function", own), "a tool call's function")
    arguments = _parsed(function.get("arguments") or {}, "a tool call's arguments")
    require(isinstance(arguments, dict), "a tool call's arguments must be an object")
    name = _text(function.get("name"), "a tool call's name")
    return called_function(str(own.get("id", "")), name, arguments)


def _tool(tool: object) -> Json:
    own = _given(_parsed(tool, "a tool"), "each tool")
    function = _given(own.get("function", own), "a tool's function")
    parameters = _parsed(function.get("parameters"), "a tool's parameters")
    name = _text(function.get("name"), "a tool's name")
    return template_tool(name, function.get("description", ""), parameters)


def _message(message: object) -> tuple[Json, bool]:
    """As a template takes it, and whether it is learned."""
    own = _given(message, "each message")
    speaker = str(own.get("role", own.get("from", ""))).lower()
    require(speaker in _ROLES, f"{speaker[:40]!r} is no role; use system, user, assistant or tool")
    role = _ROLES[speaker]
    content = own.get("content", own.get("value"))
    calls = _list(own.get("tool_calls"), "tool_calls")
    if speaker == "function_call":
        written = _parsed(content, "a function_call")
        calls = written if isinstance(written, list) else [written]
        content = None
    elif "function_call" in own:
        calls = [own["function_call"]]
    require(content is not None or calls, "a message has no content")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    thoughts = (own.get(key) for key in ("reasoning_content", "reasoning", "thinking"))
    as_served = template_message(
        role,
        _text("" if content is None else content, "a message's content"),
        name=str(own.get("name", "")),
        tool_calls=list(map(_call, calls)),
        tool_call_id=str(own.get("tool_call_id", "")),
        reasoning=_text(next(filter(None, thoughts), ""), "a message's reasoning"),
    )
    weight = own.get("weight", 1)
    require(weight in (0, 1), f"a message's weight must be the number 0 or 1, got {weight!r:.40}")
    # An empty answer is a missing one, as in a table, and would teach the model to say nothing.
    is_answer = role == "assistant" and bool(as_served["content"].strip() or calls)
    return as_served, is_answer and weight == 1


def _said(role: str, value: PyTree, what: str) -> list:
    """A field that has either one speaker's text, or messages."""
    is_messages = isinstance(value, list) or spells_messages(value)
    return _list(value, what) if is_messages else [{"role": role, "content": _text(value, what)}]


def _alpaca(record: Json) -> Iterator[Json]:
    request = (_text(record.get(name, ""), name) for name in ("instruction", "input", "context"))
    last = ["\n\n".join(filter(None, request)), record.get("output", record.get("response"))]
    for pair in (*_list(record.get("history"), "history"), last):
        require(isinstance(pair, list) and len(pair) == 2, "history must be a list of pairs")
        yield {"role": "user", "content": pair[0]}
        yield {"role": "assistant", "content": pair[1]}


def _conversation(record: Json, where: str) -> Conversation:
    context: list = []  # What is only read, even if the assistant has said it.
    field = next((name for name in MESSAGE_FIELDS if record.get(name)), None)
    is_pair = False
    if field:
        rest = _list(record[field], field)
    elif "instruction" in record:
        rest = list(_alpaca(record))
    elif "prompt" in record:
        context = _said("user", record["prompt"], "prompt")
        rest = _said("assistant", record.get("completion", record.get("response")), "completion")
        is_pair = isinstance(record["prompt"], str) and not spells_messages(record["prompt"])
        is_pair = is_pair and len(rest) == 1
    else:
        rest = []
    require(len(context + rest) <= MAX_MESSAGES, f"it has over {MAX_MESSAGES:,} messages")
    turns = list(map(_message, context + rest))
    turns[: len(context)] = [(message, False) for message, _ in turns[: len(context)]]
    if record.get("system") and turns and turns[0][0]["role"] != "system":
        turns.insert(0, _message({"role": "system", "content": record["system"]}))
        is_pair = False
    variables = _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    require(isinstance(variables, dict), "chat_template_kwargs must be an object")
    tools = list(map(_tool, _list(record.get("tools") or record.get("functions"), "tools")))
    # An assistant that speaks first has no prompt to answer.
    answers = tuple(number for number, (_, is_learned) in enumerate(turns) if is_learned and number)
    chat = Chat([message for message, _ in turns], tools, variables)
    return Conversation(chat, answers, where, is_pair)


def read_conversation(record: Mapping[str, object], where: str) -> Conversation:
    try:
        conversation = _conversation(_given(record, "a record"), where)
        conversation.text.encode()
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a \\u surrogate pair") from None
    except TypeError:  # Such as a Parquet file's dates.
        raise InputError(f"{where} holds a value that JSON has no form for") from None
    return conversation
