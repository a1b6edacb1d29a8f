"""What all of OpenAI's requests share: errors, strict parsing and the options of sampling."""

import abc
import json
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from moe_jax.config import Sampling
from moe_jax.data import Tokenizer
from moe_jax.data.chat import Chat
from moe_jax.files import Json
from moe_jax.inference.answer_grammar import AnswerShape
from moe_jax.inference.generator import Prompt
from moe_jax.schema import Fields
from moe_jax.serving.writers import Head, Writer

MAX_CHOICES = 128  # Prompts × n, in one request.
MAX_JSON_CHARS = 500_000  # Of one schema, or other JSON that a client is free to shape.
MAX_JSON_DEPTH = 64
_MAX_FIELDS = 100

# Otherwise pydantic would make a record of each wrong item, and a body can have a million.
type List[Item] = Annotated[list[Item], Field(fail_fast=True)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]

# Parameters of OpenAI, vLLM and llama.cpp that are accepted only where they change nothing.
_NEUTRAL: dict[str, tuple] = {
    "background": (False,),
    "bad_words": ([],),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}
# Labels, and hints about speed, billing or storage.
_IGNORED = {
    *("cache_prompt", "include_obfuscation", "metadata", "mm_processor_kwargs", "prediction"),
    *("priority", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("request_id", "safety_identifier", "service_tier", "store", "user", "verbosity"),
}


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


def within_limits(value: Json) -> Json:
    level: list[object] = [value]
    for _ in range(MAX_JSON_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]  # type: ignore[attr-defined]
    if level:
        raise ValueError(f"it is nested over {MAX_JSON_DEPTH} deep")
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    if len(text) > MAX_JSON_CHARS:
        raise ValueError(f"it is over the limit of {MAX_JSON_CHARS:,} characters")
    text.encode()  # Refuses half of a surrogate pair.
    return value


FreeJson = Annotated[Json, pydantic.AfterValidator(within_limits)]


class Strict(pydantic.BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    """An object of a request, in which null means that a field was not given."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        if len(values) > _MAX_FIELDS:
            raise ValueError(f"it has over {_MAX_FIELDS} fields")
        known = cls.model_fields

        def is_idle(name: str, value: object) -> bool:
            return name not in known and (name in _IGNORED or value in _NEUTRAL.get(name, ()))

        return {k: v for k, v in values.items() if v is not None and not is_idle(k, v)}

    @classmethod
    def parse(cls, values: object) -> Self:
        if not isinstance(values, dict):
            raise Refusal(400, "the body must be a JSON object")
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problem = max(error.errors(), key=lambda found: len(found["loc"]))  # The most exact.
        # Parts with a bracket name the members of a union, which mean nothing to a client.
        path = [str(part)[:100] for part in problem["loc"] if "[" not in str(part)]
        where = ".".join(path) or "the body"
        field = path[0] if path else None
        if problem["type"] in ("extra_forbidden", "none_required"):
            raise Refusal(400, f"{where} is not supported", field, "unsupported_parameter")
        raise Refusal(400, f"{where}: {problem['msg'].removeprefix('Value error, ')[:300]}", field)


class Lenient(Strict, extra="ignore"):
    """A part of an earlier answer, which clients send back with fields of their own."""


class ContentPart(Lenient):
    @pydantic.field_validator("type", mode="before", check_fields=False)
    @classmethod
    def _refuse_other_media(cls, kind: object) -> object:
        is_other = any(word in str(kind) for word in ("image", "audio", "video", "file"))
        if is_other:
            raise ValueError("the content must be text, since images and other media are not read")
        return kind


class _StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Schema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = False  # A schema is always enforced.
    definition: FreeJson = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type json_schema needs a json_schema")
        return self

    @property
    def definition(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Options(Strict):
    """What every kind of request may set."""

    model: str = ""
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str, object] = Field({}, max_length=4096)
    min_tokens: _Count = 0
    seed: int | None = None
    stop: str | List[str] = []
    stop_token_ids: List[_Count] = Field([], max_length=4096)
    ignore_eos: bool = False
    k: int | None = Field(None, ge=1, lt=2**31)
    cache_salt: str = Field("", max_length=1000)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class Request(Options, abc.ABC):
    """A request for completions of one or more prompts."""

    prompt_field: ClassVar[str]

    max_tokens: _Count | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    response_format: ResponseFormat = ResponseFormat(type="text")
    return_token_ids: bool = False
    return_experts: bool = False

    @property
    @abc.abstractmethod
    def prompts(self) -> Sequence[Prompt | Chat]: ...

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """About how long its prompts are, in characters or in tokens."""

    @property
    @abc.abstractmethod
    def logprob_count(self) -> int | None:
        """How many top logprobs it wants, or None if it wants no logprobs at all."""

    @abc.abstractmethod
    def writer(self, head: Head, tokenizer: Tokenizer) -> Writer: ...

    @property
    def echoes(self) -> bool:
        return False

    @property
    def has_schemas(self) -> bool:
        return self.response_format.definition is not None

    def shape(self, tokenizer: Tokenizer, prompt: list[int]) -> AnswerShape:
        return AnswerShape(schema=self.response_format.definition)

    def sampling(self, defaults: Fields, max_tokens: int) -> Sampling:
        """`defaults` are the checkpoint's. Without any, the temperature is 1, as OpenAI's is."""
        names = Options.model_fields.keys() & Sampling.__dataclass_fields__.keys()
        given = {name: getattr(self, name) for name in names & self.model_fields_set}
        if self.seed == -1:  # As llama.cpp and vLLM write "none".
            given["seed"] = None
        elif self.seed is not None:
            given["seed"] = self.seed % 2**64
        if self.top_k == -1:  # As vLLM writes "all".
            given["top_k"] = 0
        if not self.stop:
            given.pop("stop", None)
        return Sampling(**{"temperature": 1.0, **defaults, **given, "max_tokens": max_tokens})
