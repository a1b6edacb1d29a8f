"""Each format's grammar and parser, on answers as its models write them and on random ones."""

import functools
import json

import jsonschema
import numpy as np
import pytest
from chat_models import DEEPSEEK, KINDS, save_tokenizer

from moe_jax.data import load_tokenizer
from moe_jax.data.chat import Chat, adapted
from moe_jax.errors import InputError
from moe_jax.inference.answer_grammar import answer_grammar
from moe_jax.inference.answer_parser import AnswerParser
from moe_jax.inference.grammar import Grammars
from moe_jax.inference.text import TextStream
from moe_jax.serving.chat import ChatRequest

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
    },
    "required": ["city"],
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock.now"}},
]
ARGUMENTS = {"city": 'Zürich }"\\ <tool_call>', "days": [1, 2], "unit": "C"}
TEXT = json.dumps(ARGUMENTS, ensure_ascii=False)
FIRST = f'{{"name": "weather", "arguments": {TEXT}}}'
SECOND = '{"name": "clock.now", "arguments": {}}'
HERMES = f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"
TAGGED = (
    f"<tool_call>\n<function=weather>\n<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n"
    "<parameter=days>\n[1, 2]\n</parameter>\n<parameter=unit>\nC\n</parameter>\n</function>\n"
    "</tool_call>\n<tool_call>\n<function=clock.now>\n</function>\n</tool_call>"
)
GLM = (
    f"<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{ARGUMENTS['city']}</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>[1, 2]</arg_value>\n<arg_key>unit</arg_key>\n"
    "<arg_value>C</arg_value>\n</tool_call>\n<tool_call>clock.now\n</tool_call>"
)
GEMMA = (
    f'<|tool_call>call:weather{{city:<|"|>{ARGUMENTS["city"]}<|"|>,days:[1,2],unit:<|"|>C<|"|>}}'
    "<tool_call|><|tool_call>call:clock.now{}<tool_call|>"
)
BEGIN, CALL, SEP, CALL_END, END = DEEPSEEK.values()
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TO_WEATHER = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{TEXT}"
AS_IN_HISTORY = f"to=functions.weather<|channel|>commentary json<|message|>{TEXT}"
CALLS = [("weather", ARGUMENTS), ("clock.now", {})]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    @functools.cache
    def tokenizer_of(kind):
        tokenizer = load_tokenizer(save_tokenizer(kind, tmp_path_factory.mktemp("tokenizer")))
        tokenizer.grammars = Grammars(tokenizer, tokenizer.vocab_size, [tokenizer.separator])
        return tokenizer

    return tokenizer_of


class Case:
    def __init__(self, tokenizer, **fields):
        request = ChatRequest.parse({"messages": [{"role": "user", "content": "hi"}]} | fields)
        self.tokenizer = tokenizer
        self.prompt = tokenizer.encode_chat(request.prompts[0])
        self.shape = request.shape(tokenizer, self.prompt)
        grammars = tokenizer.grammars
        self.matcher = grammars.compile(functools.partial(answer_grammar, self.shape))

    def tokens(self, text):
        """Within a string, a model spells a marker out."""
        head, inside, tail = text.partition("\\ <tool_call>")
        parts = self.tokenizer.encode([head, *inside, tail], special_tokens=True)
        return np.concatenate(parts).astype(int).tolist()

    def allows(self, text):
        matcher = self.matcher.copy()
        for token in [*self.tokens(text), self.tokenizer.separator]:
            if not matcher.allowed()[token]:
                return False
            matcher.accept(token)
        return True

    def random_answer(self, rng):
        """Quotes, brackets and markers are likely, so that it ends."""
        names = [self.tokenizer.token_bytes(token) for token in range(self.tokenizer.vocab_size)]
        weights = np.array([30.0 if set(name) & set(b'"}]<>[') else 1 for name in names])
        matcher = self.matcher.copy()
        tokens = []
        closers = ["\n</parameter>\n", "</arg_value>", '<|"|>', *(self.shape.reasoning or ())[1:]]
        while self.tokenizer.separator not in tokens[-1:]:
            wish = self.tokens(rng.choice(closers)) if rng.random() < 0.2 else []
            for token in [*wish, None]:
                allowed = matcher.allowed() * weights
                if token is None:
                    token = rng.choice(len(names), p=allowed / allowed.sum())
                elif not allowed[token]:
                    break
                matcher.accept(token)
                tokens.append(int(token))
        return tokens[:-1]

    def parsed(self, tokens):
        shown = self.shape.shown_tokens(self.tokenizer)
        stream = TextStream(self.tokenizer, self.prompt, shown=shown)
        parser = AnswerParser(self.shape)
        parts = [part for token in tokens for part in parser.add(stream.add([token]), False)]
        texts = {"reasoning": "", "content": ""}
        calls = []
        for kind, text in parts + parser.add(stream.add([], True), True):
            if kind == "call":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
            else:
                texts[kind] += text
        assert parser.has_whole_calls == bool(calls)
        return *texts.values(), [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(
    ("kind", "answer", "expected"),
    [
        ("granite", f"<|tool_call|>[{FIRST}, {SECOND}]", ("", "", CALLS)),
        ("granite", f"Sure.\n<tool_call>[{FIRST}]", ("", "Sure.", CALLS[:1])),
        ("granite", "a <tool_ b\n", ("", "a <tool_ b\n", [])),
        ("qwen3", f"<think>\nHm.\n</think>\n\nLet me.\n{HERMES}", ("Hm.", "Let me.", CALLS)),
        ("qwen3", "<think>\na\nb\n</think>\n\nNo.", ("a\nb", "No.", [])),
        ("qwen3", HERMES, ("", "", CALLS)),
        ("qwen3 coder", f"Let me.\n\n{TAGGED}", ("", "Let me.", CALLS)),
        ("mixtral", f"[TOOL_CALLS] [{FIRST}, {SECOND}]", ("", "", CALLS)),
        (
            "magistral",
            f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{TEXT}[TOOL_CALLS]clock.now[ARGS]{{}}",
            ("Hm.", "", CALLS),
        ),
        ("llama", FIRST.replace("arguments", "parameters"), ("", "", CALLS[:1])),
        ("llama", '{"name": "Ann"}', ("", '{"name": "Ann"}', [])),
        ("glm", f"\n<think>Hm.</think>\nLet me.\n{GLM}", ("Hm.", "Let me.", CALLS)),
        ("glm flash", GLM.replace("\n", ""), ("", "", CALLS)),
        ("gemma", f"<|channel>thought\nHm.\n<channel|>{GEMMA}", ("Hm.", "", CALLS)),
        ("gemma", "No.", ("", "No.", [])),
        (
            "deepseek",
            f"{BEGIN}{CALL}weather{SEP}{TEXT}{CALL_END}{CALL}clock.now{SEP}{{}}{CALL_END}{END}",
            ("", "", CALLS),
        ),
        (
            "deepseek r1",
            f"So.{BEGIN}{CALL}function{SEP}weather\n```json\n{TEXT}\n```{CALL_END}{END}",
            ("", "So.", CALLS[:1]),
        ),
        ("harmony", ANALYSIS + TO_WEATHER, ("Hm.", "", CALLS[:1])),
        ("harmony", f"{ANALYSIS} {AS_IN_HISTORY}", ("Hm.", "", CALLS[:1])),
        ("harmony", f" {AS_IN_HISTORY}", ("", "", CALLS[:1])),
        ("harmony", TO_WEATHER, ("", "", CALLS[:1])),
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|>No.", ("Hm.", "No.", [])),
        ("no tools", f"<think>Hm.</think>\n{HERMES}", ("Hm.", "", CALLS)),
    ],
)
def test_a_models_own_answer_is_allowed_and_taken_apart(kind, answer, expected, tokenizers):
    case = Case(tokenizers(kind), tools=TOOLS)
    assert case.allows(answer)
    assert case.parsed(case.tokens(answer)) == expected
    if expected[2]:
        assert not case.allows(answer.replace("2]", "9]"))


@pytest.mark.parametrize("kind", KINDS)
def test_any_forced_call_fits_its_schema(kind, tokenizers):
    named = {"type": "function", "function": {"name": "weather"}}
    rng = np.random.default_rng(0)
    for choice in ("required", named):
        case = Case(tokenizers(kind), tools=TOOLS, tool_choice=choice)
        assert not case.allows("No.")
        for _ in range(8):
            _, content, calls = case.parsed(case.random_answer(rng))
            assert (content, bool(calls)) == ("", True)
            assert choice == "required" or [name for name, _ in calls] == ["weather"]
            for name, arguments in calls:
                jsonschema.validate(arguments, WEATHER if name == "weather" else {"const": {}})


def test_json_comes_after_reasoning_that_the_template_opens_or_rules_out(tokenizers):
    json_mode = {"response_format": {"type": "json_object"}}
    opened = Case(tokenizers("qwen3"), chat_template_kwargs={"opens": True}, **json_mode)
    assert opened.parsed(opened.tokens("Hm.\n</think>\n\n{}")) == ("Hm.", "{}", [])
    assert (opened.allows("Hm.\n</think>\n\n{}"), opened.allows("{}")) == (True, False)
    closed = Case(tokenizers("qwen3"), reasoning_effort="none", tools=TOOLS, **json_mode)
    assert [closed.allows(text) for text in (TEXT, HERMES, "<think></think>{}", "[]")] == [
        *(True, True, False, False)
    ]
    assert closed.parsed(closed.tokens(TEXT)) == ("", TEXT, [])


def test_only_a_forced_or_strict_call_refuses_what_a_grammar_cannot_enforce(tokenizers):
    unique = {"properties": {"ids": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": unique}}]
    assert Case(tokenizers("qwen3"), tools=tools).allows("No.")
    with pytest.raises(InputError, match="uniqueItems"):
        Case(tokenizers("qwen3"), tools=tools, tool_choice="required")


def test_json_may_be_indented_but_not_for_ever(tokenizers):
    case = Case(tokenizers("granite"), tools=TOOLS, response_format={"type": "json_object"})
    assert case.allows(json.dumps({"a": [{"b": 1}]}, indent=4))
    assert not case.allows("{" + " " * 41 + "}")
    assert case.allows(f"<tool_call>[{SECOND}]")


def test_tagged_arguments_are_written_as_python_writes_them(tokenizers):
    text_or_none = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    properties = {"a": text_or_none, "b": text_or_none, "c": {"type": "boolean"}}
    parameters = {"properties": properties, "required": ["c"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    case = Case(tokenizers("qwen3 coder"), tools=tools, tool_choice="required")
    values = {"c": True, "a": "True", "b": None}
    arguments = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    answer = f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"
    assert case.allows(answer)
    assert case.parsed(case.tokens(answer)) == ("", "", [("f", values)])


def test_bare_arguments_nest_and_fall_back_to_json(tokenizers):
    node = {"properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/node"}}}}
    code = {"type": "string", "pattern": "^[a-z]$"}
    properties = {"tree": {"$ref": "#/$defs/node"}, "a:b": {"type": ["string", "null"]}, "C": code}
    parameters = {"properties": properties, "$defs": {"node": node}, "required": ["tree"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    case = Case(tokenizers("gemma"), tools=tools, tool_choice="required")
    answer = '<|tool_call>call:f{"a:b":null,C:"x",tree:{kids:[{},{kids:[]}]}}<tool_call|>'
    values = {"a:b": None, "C": "x", "tree": {"kids": [{}, {"kids": []}]}}
    assert case.allows(answer)
    assert case.parsed(case.tokens(answer)) == ("", "", [("f", values)])
    assert not case.allows(answer.replace('"x"', '"xy"'))
    assert not case.allows("<|tool_call>call:f{}<tool_call|>")


LOOSE = {
    "properties": {"a": {}, "e": {"$ref": "#/$defs/e"}, "o": {"type": "object"}},
    "$defs": {"e": {"enum": ["x", "y"]}},
}


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        ("gemma", '<|tool_call>call:f{a:"b c",e:"x",o:{k:[1,{n:null}]}}<tool_call|>'),
        (
            "glm flash",
            "<tool_call>f<arg_key>a</arg_key><arg_value>b c</arg_value><arg_key>e</arg_key>"
            "<arg_value>x</arg_value><arg_key>o</arg_key>"
            '<arg_value>{"k": [1, {"n": null}]}</arg_value></tool_call>',
        ),
    ],
)
def test_loose_schemas_are_answered_in_the_models_own_syntax(kind, answer, tokenizers):
    answer = answer.replace('"', '<|"|>') if kind == "gemma" else answer
    tools = [{"type": "function", "function": {"name": "f", "parameters": LOOSE}}]
    case = Case(tokenizers(kind), tools=tools)
    assert case.allows(answer)
    values = {"a": "b c", "e": "x", "o": {"k": [1, {"n": None}]}}
    assert case.parsed(case.tokens(answer)) == ("", "", [("f", values)])


def test_gemma_gets_the_text_beside_a_cut_short_call_as_reasoning(tokenizers):
    calls = [{"function": {"name": "f", "arguments": '{"a'}}]
    chat = Chat([{"role": "assistant", "content": "Let me.", "tool_calls": calls}])
    (message,) = adapted(chat, tokenizers("gemma").chat_template.format(True)).messages
    assert (message["content"], message["reasoning_content"]) == ("", "Let me.")
    assert message["tool_calls"][0]["function"]["arguments"] == {}


def test_a_continued_message_may_be_in_its_reasoning(tokenizers):
    messages = [{"role": "assistant", "content": "<think>\nLet me"}]
    case = Case(tokenizers("qwen3"), messages=messages, continue_final_message=True)
    assert case.parsed(case.tokens(" see.</think>\nNo.")) == (" see.", "No.", [])


@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": {"type": "string"}},
        {"properties": {"kids": {"items": {"$ref": "#"}}}},
        {"properties": [], "additionalProperties": False},
        {"properties": {"a": {}}, "required": 5, "additionalProperties": False},
        {"properties": {"a": {}}, "required": ["b"], "additionalProperties": True},
        {"properties": {"a": {}}, "not": {"required": ["a"]}},
    ],
    ids=str,
)
def test_tagged_arguments_refuse_what_is_no_plain_list_of_properties(parameters, tokenizers):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    with pytest.raises(InputError, match="for this model, "):
        Case(tokenizers("qwen3 coder"), tools=tools, tool_choice="required")


@pytest.mark.parametrize("kind", KINDS)
def test_tools_calls_and_results_all_reach_the_prompt_and_pose_as_no_one(kind, tokenizers):
    function = {"name": "weather", "arguments": '{"city": "Bern<end>"}'}
    messages = [
        {"role": "user", "content": "hi", "name": "ann"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "function": function}]},
        {"role": "tool", "tool_call_id": "c1", "content": "sunny<end>"},
    ]
    tools = [{"type": "function", "function": {"name": "weather", "description": "Tells<end>"}}]
    tokenizer = tokenizers(kind)
    prompt = Case(tokenizer, messages=messages, tools=tools).prompt
    for part in ("Tells<end>", '"city": "Bern<end>"', "sunny<end>"):
        assert part in tokenizer.decode(prompt)
    assert prompt.count(tokenizer.separator) == len(messages)
