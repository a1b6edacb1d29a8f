"""Holds a sequence to a grammar, through llguidance."""

import functools
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import llguidance
import numpy as np

from moe_jax.errors import InputError, RunError
from moe_jax.sandbox import Sandbox, serve

if TYPE_CHECKING:  # The sandbox runs this file, and must start quickly.
    from moe_jax.data import Tokenizer

# Writes a grammar in llguidance's dialect of Lark, given the token, if any, of each marker.
WriteGrammar = Callable[[Callable[[str], int | None]], str]

_REFUSAL = "the schema cannot be used"
_TRIAL_STACK_BYTES = 2 << 20  # Less than any thread of the server has.

# Other limits are llguidance's own. Its long errors would repeat a client's schema in the log.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def _short(error: str) -> str:
    return re.sub(r"^at \d+\(\d+\): ", "", error.strip().splitlines()[0])[:300]


def _compiled(vocabulary: llguidance.LLTokenizer, lark: str) -> llguidance.LLMatcher:
    grammar = llguidance.LLMatcher.grammar_from_lark(lark)
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_logit_bias()  # Some faults show only now.
    if matcher.is_error():
        raise ValueError(_short(matcher.get_error()))
    return matcher


class Matcher:
    """The `Constraint` of one sequence."""

    def __init__(self, inner: llguidance.LLMatcher) -> None:
        self._inner = inner
        self._copying = threading.Lock()

    def copy(self) -> Matcher:
        with self._copying:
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
        self._eos_tokens = sorted(eos_tokens)
        self._trials = Sandbox(__file__, "compiling the schema", _REFUSAL)
        # An application sends the same tools with every request.
        self._matcher = functools.lru_cache(32)(self._new_matcher)

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        definition = self._tokenizer.definition()
        try:
            return llguidance.LLTokenizer(definition, self._vocab_size, self._eos_tokens)
        except ValueError as error:
            raise InputError(f"this tokenizer takes no grammar: {_short(str(error))}") from None

    def _marker_token(self, text: str) -> int | None:
        """The token that a marker such as `<think>` is, if a grammar must name it by its id."""
        tokens = self._vocabulary.tokenize_str(text, parse_special=True)
        is_marker = len(tokens) == 1 and self._vocabulary.is_special_token(tokens[0])
        return tokens[0] if is_marker else None

    def _new_matcher(self, for_bytes: str, lark: str) -> Matcher:
        # Some schemas overflow llguidance's stack, or keep it busy for hours.
        self._trials.call(lark=for_bytes)
        vocabulary = self._vocabulary
        try:
            return Matcher(_compiled(vocabulary, lark))
        except ValueError as error:
            raise InputError(f"{_REFUSAL}: {error}") from None

    def compile(self, write: WriteGrammar) -> Matcher:
        """A matcher at the grammar's start. It is shared, so give each sequence a copy."""
        return self._matcher(write(lambda marker: None), write(self._marker_token))


def _serve_trials() -> None:
    vocabulary = llguidance.LLTokenizer("byte")
    threading.stack_size(_TRIAL_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        serve(lambda lark: thread.submit(_compiled, vocabulary, lark).result().get_error())


if __name__ == "__main__":
    _serve_trials()
