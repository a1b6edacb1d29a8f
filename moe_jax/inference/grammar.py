"""Holds a sequence to a grammar, through llguidance."""

import functools
import re
from collections.abc import Collection

import llguidance
import numpy as np

from moe_jax.data import Tokenizer
from moe_jax.errors import InputError, RunError

# Other limits are llguidance's own. Its long errors would repeat a client's schema in the log.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def _short(error: str) -> str:
    return re.sub(r"^at \d+\(\d+\): ", "", error.strip().splitlines()[0])[:300]


class Matcher:
    """The `Constraint` of one sequence."""

    def __init__(self, inner: llguidance.LLMatcher) -> None:
        self._inner = inner

    def copy(self) -> "Matcher":
        return Matcher(self._inner.deep_copy())

    def allowed(self) -> np.ndarray:
        biases = np.frombuffer(self._inner.compute_logit_bias(), np.uint8)
        if self._inner.is_error():
            raise RunError(f"the schema could not be followed: {_short(self._inner.get_error())}")
        return biases != 0

    def accept(self, token: int) -> None:
        self._inner.consume_token(token)


class Grammars:
    """Compiles grammars for one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_tokens = sorted(token for token in eos_tokens if token < vocab_size)

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        definition = self._tokenizer.definition()
        try:
            return llguidance.LLTokenizer(definition, self._vocab_size, self._eos_tokens)
        except ValueError as error:
            raise InputError(f"this tokenizer takes no grammar: {_short(str(error))}") from None

    def marker_token(self, text: str) -> int | None:
        """The token that a marker such as `<think>` is, if a grammar must name it by its id."""
        tokens = self._vocabulary.tokenize_str(text, parse_special=True)
        is_marker = len(tokens) == 1 and self._vocabulary.is_special_token(tokens[0])
        return tokens[0] if is_marker else None

    def compile(self, lark: str) -> Matcher:
        """Takes a grammar in llguidance's dialect of Lark."""
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        inner = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        inner.compute_logit_bias()  # Some faults show only now.
        if inner.is_error():
            raise InputError(f"the schema cannot be used: {_short(inner.get_error())}")
        return Matcher(inner)
