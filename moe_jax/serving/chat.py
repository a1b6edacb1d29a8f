"""`/v1/chat/completions`."""

import collections
import dataclasses
import functools
import json
from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from moe_jax.data import Tokenizer
from moe_jax.data.chat import MAX_MESSAGES, Chat, called_function, template_message, template_tool
from moe_jax.files import Json
from moe_jax.inference.answer_grammar import AnswerShape
from moe_jax.inference.programs import MAX_TOP_LOGPROBS
from moe_jax.inference.schemas import Function
from moe_jax.serving.logprobs import Aligned
from moe_jax.serving.protocol import (
    ContentPart,
    FreeJson,
    Lenient,
    List,
    Request,
    Strict,
    within_limits,
)
from moe_jax.serving.writers import ChoicesWriter, Delta, Head, Writer, finite, new_id

MAX_TOOLS = 256

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Effort = Annotated[str, Field(pattern=r"^[a-z]{1,16}$")]


class _TextPart(ContentPart):
    type: Literal["text"]
    text: str


def _read_arguments(text: object) -> object:
    """Those of a call that was cut short are no JSON object, and stay text."""
    try:
        arguments = json.loads(text or "{}") if isinstance(text, str) else text
    except ValueError, RecursionError:
        return text
    return within_limits(arguments) if isinstance(arguments, dict) else text


Arguments = Annotated[Json | str, pydantic.BeforeValidator(_read_arguments)]


class _CalledFunction(Lenient):
    name: str
    arguments: Arguments = {}


class _ToolCall(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[List[_TextPart], Field(max_length=MAX_MESSAGES)] = ""
    name: str = ""
    tool_calls: List[_ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    audio: None = None
    function_call: None = None

    def for_template(self) -> Json:
        parts = self.content
        content = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        calls = [
            called_function(call.id, call.function.name, call.function.arguments)
            for call in self.tool_calls
        ]
        return template_message(
            self.role,
            content,
            name=self.name,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning_content or self.reasoning,
        )


class FunctionDefinition(Lenient):
    name: FunctionName
    description: str = ""
    parameters: FreeJson = {"type": "object", "properties": {}}
    strict: bool = False

    @pydantic.model_validator(mode="after")
    def _takes_an_object(self) -> Self:
        if self.parameters.get("type", "object") != "object":
            raise ValueError("a function's parameters must have the type object")
        return self


class _Tool(Lenient):
    type: Literal["function"]
    function: FunctionDefinition


class _Name(Strict):
    name: str


class _NamedChoice(Strict):
    type: Literal["function"]
    function: _Name


class ChatRequest(Request):
    prompt_field = "messages"

    messages: List[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: List[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: FreeJson = {}
    documents: List[FreeJson] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: Literal[False] = False

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        if self._must_call and not self._callable():
            raise ValueError("tool_choice asks for a function that is not among the tools")
        if self._continues and (self.response_format.definition is not None or self._must_call):
            raise ValueError("continue_final_message cannot go with a schema or a forced call")
        return self

    @property
    def _must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def _continues(self) -> bool:
        return bool(self._variables()["continue_final_message"])

    def _callable(self) -> list[FunctionDefinition]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, _NamedChoice):
            return [own for own in functions if own.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions

    def _variables(self) -> Json:
        variables: Json = {
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
            "documents": self.documents or None,
        }
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables["enable_thinking"] = self.reasoning_effort != "none"
        return variables | self.chat_template_kwargs

    @functools.cached_property
    def prompts(self) -> list[Chat]:
        tools = [
            template_tool(**tool.function.model_dump(exclude={"strict"}))
            for tool in self.tools
            if self.tool_choice != "none"  # A model that is shown tools would write calls as text.
        ]
        return [
            Chat([message.for_template() for message in self.messages], tools, self._variables())
        ]

    @property
    def size(self) -> int:
        return len(json.dumps(self.prompts))

    @property
    def logprob_count(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def has_schemas(self) -> bool:
        return super().has_schemas or bool(self.tools)

    def shape(self, tokenizer: Tokenizer, prompt: list[int]) -> AnswerShape:
        functions = self._callable()
        must_call = self._must_call
        shape = AnswerShape.of_chat(tokenizer, prompt, bool(functions))
        if self._continues and shape.reasoning:
            opener, closer = shape.reasoning
            begun = self.prompts[0].messages[-1]["content"]
            if opener in begun and closer not in begun:
                shape = dataclasses.replace(shape, is_reasoning=True)
        return dataclasses.replace(
            shape,
            schema=self.response_format.definition,
            functions=tuple(
                Function(own.name, {"type": "object"} | own.parameters, own.strict or must_call)
                for own in functions
            ),
            must_call=must_call,
            is_parallel=self.parallel_tool_calls and isinstance(self.tool_choice, str),
        )

    def writer(self, head: Head, tokenizer: Tokenizer) -> Writer:
        return _ChatWriter(self, head, tokenizer)


def _logprob(data: bytes, log_prob: float | None) -> Json:
    name = data.decode(errors="backslashreplace")
    return {"token": name, "logprob": finite(log_prob), "bytes": list(data)}


class _ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, head: Head, tokenizer: Tokenizer) -> None:
        options = request.stream_options
        super().__init__(head, options.include_usage, options.continuous_usage_stats)
        self._has_logprobs = request.logprob_count is not None
        self._has_tools = bool(request.tools)
        self._tokenizer = tokenizer
        self._call_counts = collections.Counter[int]()  # By choice.

    def _with_top_logprobs(self, aligned: Aligned) -> Json:
        top = [
            _logprob(self._tokenizer.token_bytes(other, aligned.begins_text), log_prob)
            for other, log_prob in (aligned.token.top_logprobs or {}).items()
        ]
        return _logprob(aligned.data, aligned.token.log_prob) | {"top_logprobs": top}

    def _calls(self, delta: Delta, streams: bool) -> list[Json]:
        calls: dict[int, Json] = {}
        for kind, text in delta.parts:
            index = self._call_counts[delta.choice]
            if kind == "call":
                function = {"name": text, "arguments": ""}
                calls[index] = {"id": new_id("call_"), "type": "function", "function": function}
                self._call_counts[delta.choice] += 1
            elif kind == "arguments":
                call = calls.setdefault(index - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
        return [call | {"index": index} if streams else call for index, call in calls.items()]

    def content(self, delta: Delta, streams: bool) -> Json:
        message: Json = {"role": "assistant"} if delta.is_first else {}
        # A client that joins the pieces of a call should end with no content, not an empty one.
        may_be_call = streams and self._has_tools
        message["content"] = delta.text("content") or (None if may_be_call else "")
        if reasoning := delta.text("reasoning"):  # Clients look for it under either name.
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if calls := self._calls(delta, streams):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        logprobs = {"content": list(map(self._with_top_logprobs, delta.tokens))}
        return {
            "delta" if streams else "message": message,
            "logprobs": logprobs if self._has_logprobs else None,
        }
