"""`/v1/completions`."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from moe_jax.data import Tokenizer
from moe_jax.files import Json
from moe_jax.inference.programs import MAX_TOP_LOGPROBS
from moe_jax.serving.logprobs import Aligned
from moe_jax.serving.protocol import MAX_CHOICES, List, Request
from moe_jax.serving.writers import ChoicesWriter, Delta, Head, Writer, finite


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
    | Annotated[List[str], Tag("[texts]")]
    | Annotated[List[int], Tag("[ids]")]
    | Annotated[List[List[int]], Field(max_length=MAX_CHOICES), Tag("[lists]")],
    Discriminator(_prompt_form),
]


class CompletionRequest(Request):
    prompt_field = "prompt"

    prompt: _Prompt
    max_tokens: int | None = Field(16, ge=0, lt=2**31)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: Literal[True] = True

    @property
    def prompts(self) -> list:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def size(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def logprob_count(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo

    def writer(self, head: Head, tokenizer: Tokenizer) -> Writer:
        return _CompletionWriter(self, head, tokenizer)


def _token_name(data: bytes) -> str:
    """Part of a character is written as OpenAI's completions write it."""
    try:
        return data.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, head: Head, tokenizer: Tokenizer) -> None:
        options = request.stream_options
        super().__init__(head, options.include_usage, options.continuous_usage_stats)
        self._has_logprobs = request.logprobs is not None
        self._tokenizer = tokenizer

    def _top_logprobs(self, aligned: Aligned) -> dict[str, float | None] | None:
        token = aligned.token
        if token.top_logprobs is None or token.log_prob is None:
            return None
        # The token itself is always among them. Of two that read alike, the likelier stays.
        named: dict[str, float | None] = {}
        for other, log_prob in (token.top_logprobs | {token.id: token.log_prob}).items():
            name = _token_name(self._tokenizer.token_bytes(other, aligned.begins_text))
            named.setdefault(name, finite(log_prob))
        return named

    def content(self, delta: Delta, streams: bool) -> Json:
        logprobs = {
            "tokens": [_token_name(aligned.data) for aligned in delta.tokens],
            "token_logprobs": [finite(aligned.token.log_prob) for aligned in delta.tokens],
            "top_logprobs": list(map(self._top_logprobs, delta.tokens)),
            "text_offset": [aligned.offset for aligned in delta.tokens],
        }
        return {"text": delta.text("content"), "logprobs": logprobs if self._has_logprobs else None}
