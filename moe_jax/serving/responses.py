"""`/v1/responses`, without stored state. A request is turned into a chat."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Discriminator, Field, Tag

from moe_jax.data import Tokenizer
from moe_jax.files import Json
from moe_jax.serving.chat import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    ChatRequest,
    Effort,
    FunctionDefinition,
)
from moe_jax.serving.protocol import (
    ContentPart,
    FreeJson,
    Lenient,
    List,
    Options,
    Request,
    Schema,
    Strict,
)
from moe_jax.serving.response_events import ResponseWriter
from moe_jax.serving.writers import Head, Writer


class _TextPart(ContentPart):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


_Text = str | Annotated[List[_TextPart], Field(max_length=MAX_MESSAGES)]


def _joined(text: _Text) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text)


class _Message(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text


class _Call(Lenient):
    call_id: str
    name: str
    arguments: Arguments


class _Result(Lenient):
    call_id: str
    output: _Text


class _Reasoning(Lenient):
    content: _Text = ""


def _item_kind(item: object) -> str | None:
    return f"[{item.get('type') or 'message'}]" if isinstance(item, dict) else None


_Item = Annotated[
    Annotated[_Message, Tag("[message]")]
    | Annotated[_Call, Tag("[function_call]")]
    | Annotated[_Result, Tag("[function_call_output]")]
    | Annotated[_Reasoning, Tag("[reasoning]")],
    Discriminator(
        _item_kind,
        custom_error_type="item",
        custom_error_message="its type must be message, reasoning, function_call or "
        "function_call_output",
    ),
]


class _ToolKind(Lenient):
    type: Literal["function"]


class _Tool(FunctionDefinition, _ToolKind):
    """A tool. Its type is checked first, so that the error names that."""


class _NamedChoice(Strict):
    type: Literal["function"]
    name: str


class _Format(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: FreeJson = Field({}, alias="schema")

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and "definition" not in self.model_fields_set:
            raise ValueError("the type json_schema needs a schema")
        return self


class _TextOptions(Strict):
    format: _Format = _Format(schema={})


class _ReasoningOptions(Lenient):
    effort: Effort | None = None


def _messages(items: list[_Item]) -> list[Json]:
    """An answer's reasoning, text and calls are separate items, and make one message."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, _Result):
            content = _joined(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            continue
        if isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": _joined(item.content)})
            continue
        last = messages[-1] if messages else {}
        has_room = isinstance(item, _Call) or not last.get("content")
        if not (last.get("role") == "assistant" and has_room):
            messages.append({"role": "assistant", "tool_calls": []})
        if isinstance(item, _Call):
            function = {"name": item.name, "arguments": item.arguments}
            messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
        else:
            field = "reasoning_content" if isinstance(item, _Reasoning) else "content"
            messages[-1][field] = _joined(item.content)
    return messages


class _ResponsesChat(ChatRequest):
    prompt_field = "input"

    repeated: Json  # The request's fields that a response repeats.

    def writer(self, head: Head, tokenizer: Tokenizer) -> Writer:
        return ResponseWriter(head, self.repeated)


class ResponsesRequest(Options):
    input: str | Annotated[List[_Item], Field(min_length=1, max_length=MAX_MESSAGES - 1)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    tools: List[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: List[Literal["reasoning.encrypted_content"]] = []  # Reasoning is sent as plain text.
    chat_template_kwargs: FreeJson = {}

    def as_chat(self) -> Request:
        items = self.input
        messages = (
            [{"role": "user", "content": items}] if isinstance(items, str) else _messages(items)
        )
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        choice: object = self.tool_choice
        if isinstance(choice, _NamedChoice):
            choice = {"type": "function", "function": {"name": choice.name}}
        form = self.text.format
        shared = {*Options.model_fields, "parallel_tool_calls", "chat_template_kwargs"}
        repeated = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature"}
        repeated |= {"tool_choice", "tools", "top_p"}
        chat = self.model_dump(include=shared, exclude_unset=True) | {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": tool.model_dump()} for tool in self.tools],
            "tool_choice": choice,
            "response_format": {"type": form.type, "json_schema": {"schema": form.definition}},
            "reasoning_effort": self.reasoning.effort,
            "repeated": self.model_dump(include=repeated),
        }
        return _ResponsesChat.parse(chat)
