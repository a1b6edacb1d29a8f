"""OpenAI's requests, answers and errors, as far as this server knows them."""

import math
from typing import Annotated, ClassVar, Literal, NamedTuple, Self, TypeVar

import pydantic
from pydantic import Discriminator, Field, Tag

from moe_jax.config import Sampling
from moe_jax.data import Tokenizer
from moe_jax.files import Json
from moe_jax.inference.programs import MAX_TOP_LOGPROBS
from moe_jax.serving.logprobs import Aligned

MAX_CHOICES = 128  # Prompts × n, in one request.
MAX_MESSAGES = 10_000  # And parts of one message.
_MAX_FIELDS = 100

# Otherwise pydantic would make a record of each wrong item, and a body can have a million.
_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]

# Parameters that are accepted only at the value that changes nothing.
_NEUTRAL: dict[str, tuple] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none",),
    "response_format": ({"type": "text"},),
    "store": (False,),
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # They ask for nothing.


class Refusal(Exception):
    """An answer in OpenAI's error format."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        retry_seconds: int = 1,
    ) -> None:
        self.status = status
        self.retry_seconds = retry_seconds
        kind = "invalid_request_error"
        if status >= 500:
            kind = "server_error"
        elif status == 429:
            kind = "rate_limit_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Strict(pydantic.BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, values: object) -> object:
        if isinstance(values, dict) and len(values) > _MAX_FIELDS:
            raise ValueError(f"it has over {_MAX_FIELDS} fields")
        return values

    @classmethod
    def parse(cls, values: object) -> Self:
        if not isinstance(values, dict):
            raise Refusal(400, "the body must be a JSON object")
        given = {
            name: value
            for name, value in values.items()
            if value is not None and name not in _LABELS and value not in _NEUTRAL.get(name, ())
        }
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            problem = max(error.errors(), key=lambda found: len(found["loc"]))  # The most exact.
        # Parts with a bracket name the members of a union, which mean nothing to a client.
        path = [str(part)[:100] for part in problem["loc"] if "[" not in str(part)]
        where = ".".join(path) or "the body"
        field = path[0] if path else None
        if problem["type"] == "extra_forbidden":
            raise Refusal(400, f"{where} is not supported", field, "unsupported_parameter")
        raise Refusal(400, f"{where}: {problem['msg']}", field)


class _StreamOptions(Strict):
    include_usage: bool = False


class _Request(Strict):
    default_max_tokens: ClassVar[int]

    model: str = ""
    max_tokens: int | None = Field(None, ge=0, lt=2**31)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: str | _List[str] = []
    k: int | None = Field(None, ge=1, lt=2**31)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    def sampling(self) -> Sampling:
        limit = self.default_max_tokens if self.max_tokens is None else self.max_tokens
        seed = None if self.seed is None else self.seed % 2**64
        stop = [self.stop] if isinstance(self.stop, str) and self.stop else self.stop
        return Sampling(
            max_tokens=limit,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=seed,
            stop=tuple(stop),
            k=self.k,
        )


class Delta(NamedTuple):
    """What is sent of one choice at a time: all of it, or one event's part."""

    choice: int
    text: str
    tokens: list[Aligned]  # Only if log-probabilities are wanted.
    is_first: bool
    finish_reason: str | None
    k: int | None


def _finite(log_prob: float | None) -> float | None:
    return -9999.0 if log_prob == -math.inf else log_prob  # As OpenAI writes it.


def _completion_name(data: bytes) -> str:
    """Part of a character is written as OpenAI's completions write it."""
    try:
        return data.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _prompt_form(prompt: object) -> str:
    """A list is known by its first item, so that an error names the item that differs."""
    if not isinstance(prompt, list):
        return "[text]"
    first = prompt[0] if prompt else None
    if isinstance(first, str):
        return "[texts]"
    return "[lists]" if isinstance(first, list) else "[ids]"


_Prompt = Annotated[
    Annotated[str, Tag("[text]")]
    | Annotated[_List[str], Tag("[texts]")]
    | Annotated[_List[int], Tag("[ids]")]
    | Annotated[_List[_List[int]], Field(max_length=MAX_CHOICES), Tag("[lists]")],
    Discriminator(_prompt_form),
]


class CompletionRequest(_Request):
    default_max_tokens = 16
    kinds: ClassVar = ("cmpl", "text_completion", "text_completion")

    prompt: _Prompt
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def prompts(self) -> list:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def logprob_count(self) -> int | None:
        return self.logprobs

    @property
    def size(self) -> int:
        """In characters, or in tokens where the prompts are ids."""
        return sum(map(len, self.prompts))

    def choice(self, delta: Delta, tokenizer: Tokenizer) -> Json:
        def top_logprobs(aligned: Aligned) -> dict[str, float | None] | None:
            token = aligned.token
            if token.top_logprobs is None or token.log_prob is None:
                return None
            # The token itself is always among them. Of two that read alike, the likelier stays.
            named: dict[str, float | None] = {}
            for other, log_prob in (token.top_logprobs | {token.id: token.log_prob}).items():
                name = _completion_name(tokenizer.token_bytes(other, aligned.begins_text))
                named.setdefault(name, _finite(log_prob))
            return named

        scores = None
        if self.logprobs is not None:
            scores = {
                "tokens": [_completion_name(aligned.data) for aligned in delta.tokens],
                "token_logprobs": [_finite(aligned.token.log_prob) for aligned in delta.tokens],
                "top_logprobs": list(map(top_logprobs, delta.tokens)),
                "text_offset": [aligned.offset for aligned in delta.tokens],
            }
        return {
            "index": delta.choice,
            "text": delta.text,
            "logprobs": scores,
            "k": delta.k,
            "finish_reason": delta.finish_reason,
        }


class _TextPart(Strict):
    type: Literal["text"]
    text: str


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[_List[_TextPart], Field(max_length=MAX_MESSAGES)]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_empty_fields(cls, values: object) -> object:
        """Clients send an earlier answer back as they got it, with their own empty fields."""
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if k == "content" or v not in (None, [])}


class ChatRequest(_Request):
    default_max_tokens = 1024
    kinds: ClassVar = ("chatcmpl", "chat.completion", "chat.completion.chunk")
    echo: ClassVar = False

    messages: _List[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def model_post_init(self, _context: object) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    @property
    def prompts(self) -> list:
        def plain(message: _Message) -> dict[str, str]:
            parts = message.content
            content = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
            return {"role": message.role.replace("developer", "system"), "content": content}

        return [list(map(plain, self.messages))]

    @property
    def logprob_count(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def size(self) -> int:
        """In characters."""
        return sum(len(message["content"]) for message in self.prompts[0])

    def choice(self, delta: Delta, tokenizer: Tokenizer) -> Json:
        def entry(data: bytes, log_prob: float | None) -> Json:
            name = data.decode(errors="backslashreplace")
            return {"token": name, "logprob": _finite(log_prob), "bytes": list(data)}

        def with_top_logprobs(aligned: Aligned) -> Json:
            top = [
                entry(tokenizer.token_bytes(other, aligned.begins_text), log_prob)
                for other, log_prob in (aligned.token.top_logprobs or {}).items()
            ]
            return entry(aligned.data, aligned.token.log_prob) | {"top_logprobs": top}

        scores = list(map(with_top_logprobs, delta.tokens))
        role = {"role": "assistant"} if delta.is_first else {}
        return {
            "index": delta.choice,
            "delta" if self.stream else "message": role | {"content": delta.text},
            "logprobs": None if self.logprob_count is None else {"content": scores},
            "k": delta.k,
            "finish_reason": delta.finish_reason,
        }


Request = CompletionRequest | ChatRequest
