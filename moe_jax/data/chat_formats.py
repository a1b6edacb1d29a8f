"""How each kind of chat model writes its tool calls and its reasoning.

Models of one family may differ in this, so a format is recognised by the model's chat template.
"""

import json
import re
from typing import NamedTuple

from moe_jax.files import Json


class CallFormat(NamedTuple):
    """An answer's calls are `opener start call separator call … end`.

    A call is `before_name NAME before_arguments ARGUMENTS after_arguments`.

    Attributes:
        openers: what may begin the calls, the usual one first. With none, calls are a whole answer.
        separator: None if the model makes one call at a time.
        has_tagged_arguments: whether each argument is in tags of its own, instead of all in JSON.
        id_length: of a call's id, if the template insists on one.
    """

    openers: tuple[str, ...]
    start: str = ""
    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    after_arguments: str = "}"
    separator: str | None = None
    end: str = ""
    has_tagged_arguments: bool = False
    id_length: int | None = None

    def written(self, functions: list[Json]) -> str:
        """Calls with a `name` and JSON `arguments`, as the model would have written them."""
        calls = (
            f"{self.before_name}{function['name']}{self.before_arguments}"
            f"{json.dumps(function['arguments'], ensure_ascii=False)}{self.after_arguments}"
            for function in functions
        )
        return "".join(
            [*self.openers[:1], self.start, (self.separator or "").join(calls), self.end]
        )


HERMES = CallFormat(
    ("<tool_call>",), "\n", after_arguments="}\n</tool_call>", separator="\n<tool_call>\n"
)
_QWEN_CODER = HERMES._replace(
    before_name="<function=",
    before_arguments=">\n",
    after_arguments="</function>\n</tool_call>",
    has_tagged_arguments=True,
)
# Granite's small models often spell their token without its bars.
_GRANITE = CallFormat(("<|tool_call|>", "<tool_call>"), "[", separator=", ", end="]")
_MISTRAL_LIST = CallFormat(("[TOOL_CALLS]",), "[", separator=", ", end="]", id_length=9)
_MISTRAL = CallFormat(("[TOOL_CALLS]",), "", "", "[ARGS]", "", "[TOOL_CALLS]", id_length=9)
_LLAMA = CallFormat((), before_arguments='", "parameters": ')

# By a text that only such a template has. The first that is found counts.
_CALL_FORMATS = {
    "<function=": _QWEN_CODER,
    "<|tool_call|>": _GRANITE,
    "<tool_call>": HERMES,
    "[ARGS]": _MISTRAL,
    "[TOOL_CALLS]": _MISTRAL_LIST,
    '"parameters": dictionary of argument name': _LLAMA,
}
_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_MARKERS = re.compile(r"(<[\w/|]+>|\[[A-Z_/]+\])")


def split_at_markers(text: str) -> list[str]:
    """Its parts, of which those such as `<think>` or `[ARGS]` may be tokens of their own."""
    return [part for part in _MARKERS.split(text) if part]


class ChatFormat(NamedTuple):
    """What a chat template knows.

    Attributes:
        calls: Hermes's format, if the template knows none.
        has_tools: whether the template describes tools to the model, and shows their results.
        writes_calls: whether it also writes the calls of earlier answers.
        reasoning: the tags around a model's reasoning, if it reasons.
    """

    calls: CallFormat
    has_tools: bool
    writes_calls: bool
    reasoning: tuple[str, str] | None

    @classmethod
    def of(cls, template: str) -> ChatFormat:
        calls = next((known for sign, known in _CALL_FORMATS.items() if sign in template), None)
        has_tools = calls is not None and re.search(r"\btools\b", template) is not None
        writes_calls = has_tools and "tool_calls" in template
        reasoning = (tags for tags in _REASONING_TAGS if any(tag in template for tag in tags))
        calls = calls if calls and has_tools else HERMES
        return cls(calls, has_tools, writes_calls, next(reasoning, None))
