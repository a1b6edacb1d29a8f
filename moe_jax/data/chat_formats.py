"""How each kind of chat model writes its tool calls and its reasoning.

Models of one family may differ in this, so a format is recognised by the model's chat template.
"""

import json
import re
from typing import NamedTuple

from moe_jax.files import Json


class Tags(NamedTuple):
    """An argument is `start VALUE end after`, with its name for the `{}` in `start`."""

    start: str
    end: str
    after: str = ""


class Headers(NamedTuple):
    """For a model whose answer is several messages, as in gpt-oss's Harmony format.

    Attributes:
        start: of each message. The prompt ends with that of the first.
        content: follows that in the message which has the answer itself.
        pattern: a regular expression for all that a model may write in place of `content`.
    """

    start: str
    content: str
    pattern: str


class CallFormat(NamedTuple):
    """An answer's calls are `opener start call separator call … end`.

    A call is `before_name NAME before_arguments ARGUMENTS after_arguments`.

    Attributes:
        openers: what may begin the calls, the usual one first. With none, calls are a whole answer.
        separator: None if the model makes one call at a time.
        variants: what the model may also write for `before_arguments`.
        tags: if each argument is in tags of its own, instead of all in JSON.
        quote: if the arguments have bare keys, and this marker around each text.
        id_length: of a call's id, if the template insists on one.
        hands_over: what the model writes after its calls to ask for their results, if not its EOS.
    """

    openers: tuple[str, ...]
    start: str = ""
    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    after_arguments: str = "}"
    separator: str | None = None
    end: str = ""
    variants: tuple[str, ...] = ()
    tags: Tags | None = None
    quote: str | None = None
    id_length: int | None = None
    hands_over: str | None = None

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
    tags=Tags("<parameter={}>\n", "\n</parameter>\n"),
)
_GLM_ON_ONE_LINE = CallFormat(
    ("<tool_call>",),
    before_name="",
    before_arguments="",
    after_arguments="</tool_call>",
    separator="<tool_call>",
    tags=Tags("<arg_key>{}</arg_key><arg_value>", "</arg_value>"),
)
_GLM = _GLM_ON_ONE_LINE._replace(
    before_arguments="\n",
    separator="\n<tool_call>",
    tags=Tags("<arg_key>{}</arg_key>\n<arg_value>", "</arg_value>", "\n"),
)
_GEMMA = CallFormat(
    ("<|tool_call>",),
    "",
    "call:",
    "",
    "<tool_call|>",
    "<|tool_call>",
    quote='<|"|>',
    hands_over="<|tool_response>",
)


def _deepseek(words: str) -> str:
    return "<\N{FULLWIDTH VERTICAL LINE}{}\N{FULLWIDTH VERTICAL LINE}>".format(
        words.replace(" ", "▁")
    )


_DEEPSEEK = CallFormat(
    (_deepseek("tool calls begin"),),
    before_name=_deepseek("tool call begin"),
    before_arguments=_deepseek("tool sep"),
    after_arguments=_deepseek("tool call end"),
    separator="",
    end=_deepseek("tool calls end"),
)
_DEEPSEEK_FENCED = _DEEPSEEK._replace(
    before_name=f"{_DEEPSEEK.before_name}function{_DEEPSEEK.before_arguments}",
    before_arguments="\n```json\n",
    after_arguments=f"\n```{_DEEPSEEK.after_arguments}",
    separator="\n",
)
# The channel comes before the function's name or after it.
_HARMONY = CallFormat(
    ("<|channel|>commentary to=functions.", "to=functions."),
    before_name="",
    before_arguments=" <|constrain|>json<|message|>",
    after_arguments="",
    variants=(
        "<|constrain|>json<|message|>",
        " json<|message|>",
        "<|channel|>commentary json<|message|>",
        "<|channel|>commentary <|constrain|>json<|message|>",
    ),
)
_HARMONY_HEADERS = Headers(
    "<|start|>assistant", "<|channel|>final<|message|>", r"<\|channel\|>.{0,200}?<\|message\|>"
)
# Granite's small models often spell their token without its bars.
_GRANITE = CallFormat(("<|tool_call|>", "<tool_call>"), "[", separator=", ", end="]")
_MISTRAL_LIST = CallFormat(("[TOOL_CALLS]",), "[", separator=", ", end="]", id_length=9)
_MISTRAL = CallFormat(("[TOOL_CALLS]",), "", "", "[ARGS]", "", "[TOOL_CALLS]", id_length=9)
_LLAMA = CallFormat((), before_arguments='", "parameters": ')

# By texts that only such a template has all of. The first that is found counts.
_CALL_FORMATS = {
    ("<function=",): _QWEN_CODER,
    ("</arg_key><arg_value>",): _GLM_ON_ONE_LINE,
    ("<arg_key>",): _GLM,
    ("<|tool_call>",): _GEMMA,
    ("<|channel|>commentary",): _HARMONY,
    (_DEEPSEEK.before_arguments, "```json"): _DEEPSEEK_FENCED,
    (_DEEPSEEK.before_arguments,): _DEEPSEEK,
    ("<|tool_call|>",): _GRANITE,
    ("<tool_call>",): HERMES,
    ("[ARGS]",): _MISTRAL,
    ("[TOOL_CALLS]",): _MISTRAL_LIST,
    ('"parameters": dictionary of argument name',): _LLAMA,
}
# By any one text that such a template has.
_REASONING_TAGS = {
    ("<think>", "</think>"): ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"): ("[THINK]", "[/THINK]"),
    ("<channel|>",): ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis",): ("<|channel|>analysis<|message|>", "<|end|>"),
}
_MARKERS = re.compile(r'(<[\w/|"\N{FULLWIDTH VERTICAL LINE}▁]+>|\[[A-Z_/]+\])')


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
        headers: if each part of an answer is a message of its own.
    """

    calls: CallFormat
    has_tools: bool
    writes_calls: bool
    reasoning: tuple[str, str] | None
    headers: Headers | None = None

    def written_reasoning(self, text: str) -> str:
        """As the model would write it between its opening tag and its answer."""
        assert self.reasoning
        closer = self.reasoning[1]
        if self.headers:
            return f"{text}{closer}{self.headers.start}"
        return f"{text}{closer}" if closer.startswith("[") else f"\n{text}\n{closer}"

    @classmethod
    def of(cls, template: str) -> ChatFormat:
        fitting = (own for signs, own in _CALL_FORMATS.items() if all(s in template for s in signs))
        calls = next(fitting, None)
        headers = _HARMONY_HEADERS if _HARMONY_HEADERS.content in template else None
        has_tools = calls is not None and re.search(r"\btools\b", template) is not None
        writes_calls = has_tools and "tool_calls" in template
        reasoning = (
            own for signs, own in _REASONING_TAGS.items() if any(s in template for s in signs)
        )
        calls = calls if calls and has_tools else HERMES
        return cls(calls, has_tools, writes_calls, next(reasoning, None), headers)
