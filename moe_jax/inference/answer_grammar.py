"""What an answer may consist of, and the grammar that holds a model to that."""

import dataclasses
from collections.abc import Callable

from moe_jax.data import Tokenizer
from moe_jax.data.chat_formats import HERMES, CallFormat, Headers, split_at_markers
from moe_jax.files import Json
from moe_jax.inference import bare_arguments, tagged_arguments
from moe_jax.inference.grammar_rules import Rules, quoted
from moe_jax.inference.schemas import Function, json_rule, required_first


@dataclasses.dataclass(frozen=True)
class AnswerShape:
    """Reasoning, and then text or JSON, or tool calls. The default is plain text.

    Attributes:
        reasoning: the tags around it, if the model may reason.
        is_reasoning: whether the prompt has already opened that tag.
        schema: of the content, if that must be JSON.
        functions: those that it may call.
        must_call: whether it must call one.
        is_parallel: whether it may make several calls.
        headers: if the reasoning, the content and a call are each a message of their own.
    """

    reasoning: tuple[str, str] | None = None
    is_reasoning: bool = False
    schema: Json | None = None
    functions: tuple[Function, ...] = ()
    must_call: bool = False
    is_parallel: bool = True
    calls: CallFormat = HERMES
    headers: Headers | None = None

    @classmethod
    def of_chat(cls, tokenizer: Tokenizer, prompt: list[int], has_tools: bool) -> AnswerShape:
        """Free text, with the reasoning and the format of calls that the template has."""
        assert tokenizer.chat_template
        form = tokenizer.chat_template.format(has_tools)
        ending = b"".join(map(tokenizer.token_bytes, prompt[-12:])).rstrip()
        if form.headers:  # Otherwise the prompt ends within a message, which the model continues.
            is_new = ending.endswith(form.headers.start.encode())
            return cls(form.reasoning, calls=form.calls, headers=form.headers) if is_new else cls()
        # A template may open the reasoning for the model, or open and close it to rule it out.
        if not form.reasoning or ending.endswith(form.reasoning[1].encode()):
            return cls(calls=form.calls)
        return cls(form.reasoning, ending.endswith(form.reasoning[0].encode()), calls=form.calls)

    @property
    def needs_grammar(self) -> bool:
        return bool(self.functions) or self.schema is not None

    def shown_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """The special tokens that are markers, whose names the parser must see."""
        texts = list(self.reasoning or ())
        if self.headers:
            texts += [self.headers.start, self.headers.content]
        if self.functions:
            calls = self.calls
            texts += [*calls.openers, calls.before_name, calls.before_arguments]
            texts += [calls.after_arguments, calls.quote or "", *(calls.tags or ())]
        markers = {part for text in texts for part in split_at_markers(text)}
        return frozenset(i for i, name in tokenizer.special_names.items() if name in markers)


class _GrammarBuilder:
    def __init__(self, shape: AnswerShape, rules: Rules) -> None:
        self._shape = shape
        self._rules = rules

    def _head(self, function: Function) -> str:
        calls = self._shape.calls
        return calls.before_name + function.name + calls.before_arguments

    def _call(self, function: Function) -> str:
        calls = self._shape.calls
        if calls.tags:
            arguments = tagged_arguments.grammar(self._rules, calls.tags, function)
        elif calls.quote:
            arguments = bare_arguments.grammar(self._rules, calls.quote, function)
        else:
            arguments = self._rules.add(
                json_rule(required_first(function.parameters), function.is_strict)
            )
        name = calls.before_name + function.name
        heads = (name + own for own in (calls.before_arguments, *calls.variants))
        head = f"({' | '.join(map(self._rules.literal, heads))})"
        return self._rules.add(f"{head} {arguments} {self._rules.literal(calls.after_arguments)}")

    def _calls(self) -> str:
        """All that comes after the opener."""
        calls = self._shape.calls
        call = self._rules.add(" | ".join(map(self._call, self._shape.functions)))
        more = ""
        if self._shape.is_parallel and calls.separator is not None:
            more = f"({self._rules.literal(calls.separator)} {call})*"
        start = f'" "? {self._rules.literal(calls.start)}' if calls.start else ""
        return f"{start} {call} {more} {self._rules.literal(calls.end)}"

    def _answer(self) -> str:
        shape = self._shape
        content = "TEXT" if shape.schema is None else self._rules.add(json_rule(shape.schema, True))
        if shape.headers:
            content = f"{self._rules.literal(shape.headers.content)} {content}"
        if not shape.functions:
            return content
        is_free = shape.schema is None and not shape.must_call
        if not shape.calls.openers:
            opening = ""
            if is_free:
                heads = " | ".join(quoted(self._head(function)) for function in shape.functions)
                self._rules.lines.append(f"NO_CALL: TEXT & ~(SPACE ({heads}) TEXT)")
                content = "NO_CALL"
        elif shape.headers:
            opening = f'" "? ({" | ".join(map(self._rules.literal, shape.calls.openers))})'
        else:
            opening = self._rules.up_to("TEXT" if is_free else "SPACE", *shape.calls.openers)
        calls = f"{opening} {self._calls()}"
        return calls if shape.must_call else f"{content} | {calls}"

    def write(self) -> None:
        answer = self._rules.add(self._answer())
        if not self._shape.reasoning:
            self._rules.lines.append(f"start: {answer}")
            return
        opener, closer = self._shape.reasoning
        headers = self._shape.headers
        after = self._rules.literal(headers.start) if headers else "SPACE"
        thought = f"{self._rules.up_to('TEXT', closer)} {after}"
        if not self._shape.is_reasoning:
            begun = self._rules.literal(opener) if headers else self._rules.through("SPACE", opener)
            thought = f"({begun} {thought})?"
        self._rules.lines.append(f"start: {thought} {answer}")


def answer_grammar(shape: AnswerShape, marker_token: Callable[[str], int | None]) -> str:
    rules = Rules(marker_token)
    _GrammarBuilder(shape, rules).write()
    return "\n".join(rules.lines)
