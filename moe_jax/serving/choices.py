"""Follows one choice of an answer, from the engine's pieces to the deltas that are sent."""

import numpy as np

from moe_jax.data import Tokenizer
from moe_jax.files import Json
from moe_jax.inference.answer_parser import AnswerParser, Part
from moe_jax.serving.logprobs import Aligned, Aligner, Token
from moe_jax.serving.preparation import Prepared
from moe_jax.serving.protocol import Request
from moe_jax.serving.worker import Piece
from moe_jax.serving.writers import Delta


class ChoiceReader:
    """Takes one choice's pieces in order, any number at a time.

    Attributes:
        reasoning_tokens: how many tokens were generated up to the end of the reasoning so far.
    """

    def __init__(
        self, request: Request, prepared: Prepared, choice: int, tokenizer: Tokenizer
    ) -> None:
        self.reasoning_tokens = 0
        self._request = request
        self._tokenizer = tokenizer
        self._sequence = prepared.sequences[choice]
        self._given_prompt = request.prompts[choice // request.n]
        self._prompt = self._sequence.tokens[: self._sequence.prompt_length]
        self._aligner = Aligner(tokenizer, self._prompt, prepared.shown)
        self._parser = AnswerParser(prepared.shape)
        self._generated: int | None = None  # As of the last delta.

    def _scored_prompt(self) -> list[Token]:
        sequence = self._sequence
        first, *others = self._prompt
        if not sequence.prompt_log_probs:
            return list(map(Token, self._prompt))
        top_logprobs = sequence.prompt_top_logprobs or [{}] * len(others)
        return [
            Token(first),
            *map(Token, others, sequence.prompt_log_probs, top_logprobs, strict=True),
        ]

    def _echo(self) -> tuple[str, list[Aligned]]:
        first = self._prompt[0]
        if isinstance(self._given_prompt, str):  # A special token that it lacks was added.
            name = self._tokenizer.special_names.get(first, "")
            hides_first = not self._given_prompt.startswith(name)
        else:
            hides_first = [first] == self._tokenizer.bos
        return self._aligner.echo(self._scored_prompt(), hides_first)

    def _experts(self, last: Piece) -> list:
        """Of the tokens that have passed through the model since the last delta."""
        computed = len(self._prompt) + max(0, last.generated - 1)
        sent = 0 if self._generated is None else len(self._prompt) + self._generated - 1
        rows = self._sequence.experts[sent:computed]
        if last.finish_reason and last.generated:  # The last token never does.
            rows.append(np.full_like(rows[-1], -1))
        return np.array(rows).tolist()

    def _extras(self, last: Piece) -> Json:
        extras: Json = {"k": last.k}
        if self._request.return_token_ids or self._request.return_experts:
            if self._generated is None:
                extras["prompt_token_ids"] = self._prompt
            start = len(self._prompt) + (self._generated or 0)
            extras["token_ids"] = self._sequence.tokens[start : len(self._prompt) + last.generated]
        if self._request.return_experts:
            extras["experts"] = self._experts(last)
        return extras

    def read(self, pieces: list[Piece]) -> Delta:
        is_first = self._generated is None
        parts = []
        tokens: list[Aligned] = []
        if is_first and self._request.echoes:
            text, tokens = self._echo()
            parts.append(Part("content", text))
        for piece in pieces:
            is_last = piece.finish_reason is not None
            tokens += self._aligner.add(piece.token, piece.text, is_last, piece.is_eos)
            new = self._parser.add(piece.text, is_last)
            if new and new[0].kind == "reasoning":
                self.reasoning_tokens = piece.generated
            parts += new
        last = pieces[-1]
        reason = last.finish_reason
        if reason == "stop" and self._parser.has_whole_calls:
            reason = "tool_calls"
        extras = self._extras(last)
        self._generated = last.generated
        return Delta(last.choice, parts, tokens, is_first, reason, extras)
