"""From a conversation to tokens and a loss mask.

Training and serving build the same prompt for each answer, token for token. Answers
share one example for as long as the template leaves earlier turns as they were written. One that
rewrites them, as by dropping their reasoning, gives an example for each.
"""

import functools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moe_jax.data.chat import Chat
from moe_jax.data.conversations import Conversation
from moe_jax.data.tokenizers import Tokenizer
from moe_jax.errors import InputError
from moe_jax.files import Json

log = logging.getLogger(__name__)

_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"
_CALL_END_CHARS = 8


@functools.cache
def _say_reasoning_is_dropped() -> None:
    log.warning(
        "Some answers have reasoning that is not learned, as the template has thinking off. "
        "If it can think, give those records chat_template_kwargs, "
        'such as {"enable_thinking": true}'
    )


class Example(NamedTuple):
    tokens: np.ndarray
    has_loss: np.ndarray  # For each token, whether predicting it counts.


def _example(parts: list[list[int]]) -> Example:
    """Of prompts and answers in turn."""
    is_answer = np.arange(len(parts)) % 2 == 1
    return Example(np.concatenate(parts).astype(np.int32), is_answer.repeat(list(map(len, parts))))


def _common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items the two begin with alike."""
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


class _Writer:
    """Writes one conversation's turns through the template."""

    def __init__(self, chat: Chat, tokenizer: Tokenizer) -> None:
        assert tokenizer.chat_template
        self._form = tokenizer.chat_template.format(bool(chat.tools))
        self._chat = chat
        self._tokenizer = tokenizer
        self._special = f"(?:{tokenizer.special_pattern})"

    def _rendered(self, messages: Sequence[Json], as_prompt: bool) -> str:
        variables = {**self._chat.variables, "add_generation_prompt": as_prompt}
        return self._tokenizer.render_chat(Chat(messages, self._chat.tools, variables))

    def prompt(self, turn: int) -> str:
        return self._rendered(self._chat.messages[:turn], as_prompt=True)

    def _with_reasoning(self, prompt: str, answer: str, message: Json) -> str:
        """Many templates write no reasoning, as they are made for prompts, where it is dropped."""
        reasoning = message.get("reasoning_content", "")
        if not self._form.reasoning:
            if reasoning and self._tokenizer.as_plain_text(reasoning.strip()) not in answer:
                _say_reasoning_is_dropped()
            return answer
        opener, closer = self._form.reasoning
        inline = message["content"].rpartition(closer)[0].strip().removeprefix(opener)
        reasoning = self._tokenizer.as_plain_text((reasoning or inline).strip())
        ending = prompt.rstrip()
        thought, has_closer, rest = answer.partition(closer)
        if ending.endswith(closer):  # The prompt has turned thinking off.
            is_written = has_closer and thought.lstrip().startswith(opener)
            if reasoning or is_written:
                _say_reasoning_is_dropped()
            return rest if is_written else answer
        is_open = ending.endswith(opener)
        if has_closer and (not reasoning or reasoning in thought):
            return answer
        if not (reasoning or is_open):
            return answer
        written = self._form.written_reasoning(reasoning) + (rest if has_closer else answer)
        return written.removeprefix(prompt[len(ending) :]) if is_open else opener + written

    def _end_of_turn(self, messages: Sequence[Json], answer: str) -> str:
        """For a template that closes no answer, the special token that begins the next turn."""
        *earlier, last = messages
        following: Json = {"role": "user", "content": _PLACEHOLDER}
        if calls := last.get("tool_calls"):
            following |= {"role": "tool", "tool_call_id": calls[0]["id"]}
            answer_end = answer[-_CALL_END_CHARS:]
        else:
            last = {"role": "assistant", "content": _PLACEHOLDER}
            answer_end = _PLACEHOLDER
        text = self._rendered([*earlier, last, following], as_prompt=True)
        _, is_found, between = text.rpartition(_PLACEHOLDER)[0].rpartition(answer_end)
        special = re.match(rf"\s*{self._special}", between) if is_found else None
        return special[0] if special else self._tokenizer.special_names[self._tokenizer.separator]

    def answer(self, turn: int, prompt: str) -> str:
        """What the model should write after the prompt, up to the special token that ends it."""
        messages = self._chat.messages[: turn + 1]
        whole = self._rendered(messages, as_prompt=False)
        if whole.startswith(prompt):
            answer = whole.removeprefix(prompt)
        else:  # The answer begins where the text for another one would differ.
            other = [*messages[:turn], {"role": "assistant", "content": _PLACEHOLDER}]
            common = _common_length(whole, self._rendered(other, as_prompt=False))
            answer = whole[common:]
        answer = self._with_reasoning(prompt, answer, messages[turn]).rstrip()
        endings = *self._tokenizer.special_names.values(), self._form.calls.hands_over
        if answer.endswith(tuple(filter(None, endings))):
            return answer
        return answer + self._end_of_turn(messages, answer)


def _through_template(conversation: Conversation, tokenizer: Tokenizer) -> Iterator[Example]:
    writer = _Writer(conversation.chat, tokenizer)

    def encoded_after(special: int | None, text: str) -> list[int]:
        """Tokens never merge across a special one, so what came before that does not matter."""
        if special is None:
            return tokenizer.encode_rendered(text)
        return tokenizer.encode_rendered(tokenizer.token_bytes(special).decode() + text)[1:]

    parts: list[list[int]] = []
    written: str | None = None  # The text of those parts, if a later prompt may go on from them.
    for turn in conversation.answers:
        prompt = writer.prompt(turn)
        answer = writer.answer(turn, prompt)
        if parts and not (written and prompt.startswith(written)):
            yield _example(parts)
            parts = []
        last = parts[-1][-1] if parts else None
        news = prompt.removeprefix(written) if parts and written else prompt
        prompt_tokens = encoded_after(last, news)
        together = encoded_after(last, news + answer)
        if together[: len(prompt_tokens)] == prompt_tokens:
            parts += prompt_tokens, together[len(prompt_tokens) :]
            written = prompt + answer
        else:  # A token spans the two, which the model cannot write once it has the prompt.
            parts += prompt_tokens, encoded_after(tokenizer.separator, answer)
            written = None
    if parts:
        yield _example(parts)


def _without_template(conversation: Conversation, tokenizer: Tokenizer) -> Example:
    prompt, completion = (message["content"] for message in conversation.chat.messages)
    start, whole = (own.tolist() for own in tokenizer.encode([prompt, prompt + completion]))
    common = _common_length(start, whole)
    return _example([tokenizer.bos + whole[:common], [*whole[common:], tokenizer.separator]])


def examples_of(conversation: Conversation, tokenizer: Tokenizer) -> list[Example]:
    """The loss falls on each answer and the token that ends it."""
    if not conversation.answers:
        return []
    if not tokenizer.chat_template:
        if conversation.is_pair:
            return [_without_template(conversation, tokenizer)]
        raise InputError(
            f"{conversation.where} is a conversation, and the tokenizer has no chat template; "
            "name a tokenizer that has one"
        )
    try:
        return list(_through_template(conversation, tokenizer))
    except InputError as error:
        raise InputError(f"{conversation.where}: {error}") from None
