"""OpenAI's requests, answers and errors, as far as this server knows them."""

import itertools
import math
from typing import Any, ClassVar, Literal, NamedTuple

import pydantic
from pydantic import Field, StrictInt, StrictStr

from moe_jax.config import Sampling
from moe_jax.data import Tokenizer
from moe_jax.inference.blocks import MAX_ALTERNATIVES
from moe_jax.serving.settings import first_problem

MAX_CHOICES = 128  # Prompts × n, in one request.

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
        self, status: int, message: str, param: str | None = None, code: str | None = None,
        retry_seconds: int = 1,
    ) -> None:  # fmt: skip
        self.status, self.retry_seconds = status, retry_seconds
        kind = (
            "server_error"
            if status >= 500
            else "rate_limit_error"
            if status == 429
            else "invalid_request_error"
        )
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Strict(pydantic.BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    @classmethod
    def parse(cls, values: Any) -> Any:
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
            path, problem = first_problem(error)
        where, field = ".".join(path) or "the body", next(iter(path), None)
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
    stop: str | list[str] = []
    k: int | None = Field(None, ge=1, lt=2**31)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    def sampling(self) -> Sampling:
        limit = self.default_max_tokens if self.max_tokens is None else self.max_tokens
        seed = None if self.seed is None else self.seed % 2**64
        stop: Any = self.stop or ()
        return Sampling(
            max_tokens=limit,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=seed,
            stop=stop,
            k=self.k,
        )


class Token(NamedTuple):
    id: int
    log_prob: float | None  # None for a prompt's first.
    alternatives: dict[int, float] | None


class Piece(NamedTuple):
    """What one choice has gained."""

    choice: int
    text: str
    tokens: list[Token]  # Only if log-probabilities are wanted.
    generated: int  # So far.
    finish_reason: str | None  # Also "error" or "unavailable", which end the whole request.
    k: int | None = None


def _finite(log_prob: float | None) -> float | None:
    return -9999.0 if log_prob == -math.inf else log_prob  # As OpenAI writes it.


class CompletionRequest(_Request):
    default_max_tokens = 16
    kinds: ClassVar = ("cmpl", "text_completion", "text_completion")

    prompt: StrictStr | list[StrictStr] | list[StrictInt] | list[list[StrictInt]]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)

    @property
    def prompts(self) -> list:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def choice(self, piece: Piece, tokenizer: Tokenizer, offset: int) -> dict[str, Any]:
        """`offset` is how many characters the choice's earlier tokens have."""
        scores = None
        if self.logprobs is not None:
            texts = [tokenizer.spell(token.id) for token in piece.tokens]
            scores = {
                "tokens": texts,
                "token_logprobs": [_finite(token.log_prob) for token in piece.tokens],
                "top_logprobs": [
                    None
                    if t.alternatives is None
                    else {
                        tokenizer.spell(i): _finite(p) for i, p in reversed(t.alternatives.items())
                    }
                    for t in piece.tokens
                ],
                "text_offset": list(itertools.accumulate(map(len, texts), initial=offset))[:-1],
            }
        return {
            "index": piece.choice,
            "text": piece.text,
            "logprobs": scores,
            "k": piece.k,
            "finish_reason": piece.finish_reason,
        }


class _TextPart(Strict):
    type: Literal["text"]
    text: str


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_empty_fields(cls, values: Any) -> Any:
        """Clients send an earlier answer back as they got it, with their own empty fields."""
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if k == "content" or v not in (None, [])}


class ChatRequest(_Request):
    default_max_tokens = 1024
    kinds: ClassVar = ("chatcmpl", "chat.completion", "chat.completion.chunk")
    echo: ClassVar = False

    messages: list[_Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)

    def model_post_init(self, _context: Any) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    @property
    def prompts(self) -> list:
        def plain(message: _Message) -> dict[str, str]:
            parts = message.content
            content = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
            return {"role": message.role.replace("developer", "system"), "content": content}

        return [list(map(plain, self.messages))]

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def choice(self, piece: Piece, tokenizer: Tokenizer, offset: int) -> dict[str, Any]:
        def entry(token: int, log_prob: float | None) -> dict[str, Any]:
            text = tokenizer.spell(token)
            data = None if "\ufffd" in text else list(text.encode())
            return {"token": text, "logprob": _finite(log_prob), "bytes": data}

        scores = [
            entry(t.id, t.log_prob)
            | {"top_logprobs": [entry(*pair) for pair in (t.alternatives or {}).items()]}
            for t in piece.tokens
        ]
        is_first = not self.stream or piece.generated == 1
        return {
            "index": piece.choice,
            "delta" if self.stream else "message": ({"role": "assistant"} if is_first else {})
            | {"content": piece.text},
            "logprobs": None if self.alternatives is None else {"content": scores},
            "k": piece.k,
            "finish_reason": piece.finish_reason,
        }


Request = CompletionRequest | ChatRequest
