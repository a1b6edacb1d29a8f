"""From a conversation to tokens and a loss mask.

Each answer is learned after exactly the tokens that a server would give the model for it. Answers
share one example for as long as the template leaves earlier turns as they were written. One that
rewrites them, as by dropping their reasoning, gives an example for each.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moe_jax.data.chat import Chat
from moe_jax.data.conversations import Conversation
from moe_jax.data.tokenizers import Tokenizer
from moe_jax.errors import InputError
from moe_jax.files import Json

_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"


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
        self._chat = chat
        self._tokenizer = tokenizer
        self._special = f"(?:{tokenizer.special_pattern})"

    def _rendered(self, messages: Sequence[Json], as_prompt: bool) -> str:
        variables = {**self._chat.variables, "add_generation_prompt": as_prompt}
        return self._tokenizer.render_chat(Chat(messages, self._chat.tools, variables))

    def prompt(self, turn: int) -> str:
        return self._rendered(self._chat.messages[:turn], as_prompt=True)

    def _after_open_reasoning(self, prompt: str, answer: str, message: Json) -> str:
        """A prompt may open the model's reasoning, although the template never writes any."""
        template = self._tokenizer.chat_template
        tags = template and template.format(bool(self._chat.tools)).reasoning
        if not tags or not prompt.rstrip().endswith(tags[0]) or tags[1] in answer:
            return answer
        within_content = message["content"].rpartition(tags[1])[0].strip().removeprefix(tags[0])
        reasoning = self._tokenizer.as_plain_text(message.get("reasoning_content", within_content))
        return f"{reasoning.strip()}\n{tags[1]}\n\n{answer.lstrip()}"

    def _end_of_turn(self, messages: Sequence[Json], whole: str) -> str:
        """For a template that closes no answer, the special token that begins the next turn."""
        calls = messages[-1].get("tool_calls")
        following: Json = {"role": "user", "content": _PLACEHOLDER}
        if calls:
            following |= {"role": "tool", "tool_call_id": calls[0]["id"]}
        before = self._rendered([*messages, following], as_prompt=True).rpartition(_PLACEHOLDER)[0]
        between = before.rpartition(whole.rstrip()[-16:])[2]
        found = re.match(rf"\s*{self._special}", between)
        return found[0] if found else self._tokenizer.special_names[self._tokenizer.separator]

    def answer(self, turn: int, prompt: str) -> str:
        """What the model should write after the prompt, up to the special token that ends it."""
        messages = self._chat.messages[: turn + 1]
        whole = self._rendered(messages, as_prompt=False)
        if whole.startswith(prompt):
            answer = whole.removeprefix(prompt)
        else:  # The answer begins where the text for another one would differ.
            other = [*messages[:turn], {"role": "assistant", "content": _PLACEHOLDER}]
            common = _common_length(whole, self._rendered(other, as_prompt=False))
            answer = self._after_open_reasoning(prompt, whole[common:], messages[turn])
        answer = answer.rstrip()
        if answer.endswith(tuple(self._tokenizer.special_names.values())):
            return answer
        return answer + self._end_of_turn(messages, whole)


def _through_template(conversation: Conversation, tokenizer: Tokenizer) -> Iterator[Example]:
    writer = _Writer(conversation.chat, tokenizer)

    def encoded_after(special: int | None, text: str) -> list[int]:
        """Tokens never merge across a special one, so what came before that does not matter."""
        if special is None:
            return tokenizer.encode_rendered(text)
        return tokenizer.encode_rendered(tokenizer.special_names[special] + text)[1:]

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
