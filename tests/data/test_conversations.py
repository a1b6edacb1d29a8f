"""Chat records: their forms and files, their tokens and masks, and their packing."""

import csv
import json
import logging

import hypothesis
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from chat_models import save_tokenizer
from hypothesis import strategies

from moe_jax.config import DataConfig
from moe_jax.data import load_tokenizer, open_corpus, training_rows
from moe_jax.data.conversations import read_conversation
from moe_jax.data.examples import examples_of
from moe_jax.data.packing import best_fit
from moe_jax.data.readers import read_documents
from moe_jax.errors import InputError
from moe_jax.serving.chat import ChatRequest


def said(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


MESSAGES = said(("system", "Be brief."), ("user", 'Où, "cat"?\n\nHere'), ("assistant", "On a mat"))
CALL = {"id": "1", "function": {"name": "find", "arguments": '{"what": "cat"}'}}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
WITH_TOOLS = {
    "messages": [
        *said(("user", "Where is <end> the cat?")),
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "Hm"},
        {"role": "tool", "content": "mat", "tool_call_id": "1"},
        *said(("assistant", "On the mat"), ("user", "Sure?"), ("assistant", "Yes")),
    ],
    "tools": TOOLS,
}
FORMS = {
    "messages": {"messages": MESSAGES},
    "sharegpt": {
        "Conversations": [
            {"from": speaker, "value": message["content"]}
            for speaker, message in zip(("system", "Human", "gpt"), MESSAGES, strict=True)
        ]
    },
    "pair": {"system": "Be brief.", "prompt": MESSAGES[1]["content"], "completion": "On a mat"},
    "pair of messages": {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]},
    "alpaca": {
        **{"system": "Be brief.", "instruction": 'Où, "cat"?', "input": "Here"},
        "output": "On a mat",
    },
}

CALLS = "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %}"
HEAD = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
PROMPT = "{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
BODY = "{{ m.content }}" + CALLS
# Each with what the model should learn to write for the last two answers.
TEMPLATES = {
    "plain": (HEAD + "{{ m.role }}\n" + BODY + "<end>{{ '\n' }}" + PROMPT, "<end>"),
    "drops earlier reasoning": (
        HEAD + "{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}So: {% endif %}"
        f"{BODY}<end>{PROMPT}",
        "<end>",
    ),
    "closes no turn, and drops earlier reasoning": (
        HEAD
        + "<|tool_call|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}So: {% endif %}"
        + BODY
        + PROMPT.replace("ass", "<|tool_call|>ass"),
        "<|tool_call|>",
    ),
    "closes no turn": (
        HEAD + "<|tool_call|>{{ m.role }}\n" + BODY + PROMPT.replace("ass", "<|tool_call|>ass"),
        "<|tool_call|>",
    ),
    "opens reasoning that it never writes": (
        HEAD + "{{ m.role }}\n" + BODY + "<end>" + PROMPT.replace("\n", "\n<think>\n"),
        "<end>",
    ),
}


@pytest.fixture(scope="module")
def with_template(tmp_path_factory):
    def make(template):
        folder = tmp_path_factory.mktemp("tokenizer")
        save_tokenizer("granite", folder)
        (folder / "chat_template.jinja").write_text(template)
        return str(folder)

    return make


@pytest.fixture(scope="module")
def tokenizer(with_template):
    return load_tokenizer(with_template(TEMPLATES["plain"][0]))


def write(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            table = csv.DictWriter(file, list(records[0]), delimiter=";")
            table.writeheader()
            for record in records:
                table.writerow(
                    {k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()}
                )
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    else:
        path.write_text("".join(json.dumps(record) + "\r\n\r\n" for record in records))
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_every_form_in_every_file_is_the_same_conversation(suffix, tmp_path):
    for name, record in (FORMS | {"tools": WITH_TOOLS}).items():
        first, second = read_documents(write(tmp_path / f"a{suffix}", [record] * 2), "text", True)
        expected = read_conversation(WITH_TOOLS if name == "tools" else FORMS["messages"], "")
        assert first.text == second.text == expected.text, name


def runs_of_loss(example):
    edges = np.flatnonzero(np.diff(example.has_loss, prepend=False, append=False))
    return [
        (example.tokens[:start], example.tokens[start:end]) for start, end in edges.reshape(-1, 2)
    ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_follows_the_tokens_that_serving_gives_it(name, with_template):
    template, end = TEMPLATES[name]
    tokenizer = load_tokenizer(with_template(template))
    examples = examples_of(read_conversation(WITH_TOOLS, ""), tokenizer)
    assert len(examples) == (1 if name in ("plain", "closes no turn") else 3)
    runs = [run for example in examples for run in runs_of_loss(example)]
    texts = []
    for turn, (prompt, answer) in zip((1, 3, 5), runs, strict=True):
        request = ChatRequest(model="", messages=WITH_TOOLS["messages"][:turn], tools=TOOLS)
        assert prompt.tolist() == tokenizer.encode_chat(request.prompts[0])
        texts.append(b"".join(map(tokenizer.token_bytes, answer.tolist())).decode())
    start = "So: " if "drops" in name else "\n</think>" if "opens" in name else ""
    assert texts[1:] == [f"{start}On the mat{end}", f"{start}Yes{end}"]
    assert texts[0].endswith(f'{{"name": "find", "arguments": {{"what": "cat"}}}}{end}')
    assert ("Hm\n</think>" in texts[0]) == name.startswith("opens")


def test_the_mask_is_that_of_transformers_where_a_template_marks_its_answers(with_template):
    marked = "{% if m.role == 'assistant' %}{% generation %}BODY<end>{% endgeneration %}"
    marked = (marked + "{% else %}BODY<end>{% endif %}").replace("BODY", BODY)
    folder = with_template(HEAD + "{{ m.role + '\n' }}" + marked + PROMPT)
    messages = MESSAGES + said(("user", "the cat 7"), ("assistant", "sat on"))
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, return_assistant_tokens_mask=True
    )
    (ours,) = examples_of(read_conversation({"messages": messages}, ""), load_tokenizer(folder))
    assert ours.tokens.tolist() == theirs["input_ids"]
    assert ours.has_loss.tolist() == theirs["assistant_masks"]


def test_answers_in_a_prompt_or_of_weight_zero_are_not_learned():
    earlier = MESSAGES + said(("user", "Again"))
    assert read_conversation({"prompt": earlier, "completion": "No"}, "").answers == (4,)
    weighted = [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[1:]]
    assert read_conversation({"messages": weighted}, "").answers == (4,)


def test_an_empty_answer_is_missing_and_a_passage_is_kept():
    assert read_conversation({"prompt": "Hi", "completion": " "}, "").answers == ()
    dolly = read_conversation({"instruction": "Who?", "context": "Ann ran", "response": "Ann"}, "")
    assert dolly.chat.messages[0]["content"] == "Who?\n\nAnn ran"


def test_a_pair_needs_no_template():
    (example,) = examples_of(
        read_conversation({"prompt": "1+1=", "completion": "2"}, ""), load_tokenizer("bytes")
    )
    assert bytes(example.tokens[example.has_loss].tolist()) == b"2\xff"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": said(("robot", "Hi"))}, "'robot' is no role"),
        ({"messages": "[{'role': 'user'}]"}, "messages is not valid JSON"),
        ({"messages": said(("user", [{"type": "image"}]))}, "images and other media"),
        ({"messages": said(("user", 7))}, "must be a string, not int"),
        ({"prompt": "[{'content': 'Hi'}]", "completion": "Ho"}, "prompt is not valid JSON"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"instruction": "Hi", "output": None}, "has no content"),
        ({"messages": MESSAGES, "tools": "[" * 99 + "]" * 99}, "nested over 64"),
        ({"text": "Plain"}, "plain text among conversations"),
    ],
)
def test_a_bad_record_is_named(record, cause, tokenizer, tmp_path):
    path = write(tmp_path / "a.jsonl", [FORMS["messages"], record])
    with pytest.raises(InputError, match=cause) as error:
        open_corpus(DataConfig(path=str(path)), tokenizer)
    assert "line 3" in str(error.value) or "text" in record


def test_an_epoch_has_each_conversation_that_fits_once(tokenizer, tmp_path, caplog):
    records = [{"prompt": f"cat {n}", "completion": "mat " * (n % 9 + 1)} for n in range(60)]
    long = {"prompt": "x" * 99, "completion": "y"}
    path = write(tmp_path / "a.jsonl", [*records, *records[:30], long])
    data = DataConfig(path=str(path), seq_len=90, validation_fraction=0.1)
    corpus = open_corpus(data, tokenizer)
    with caplog.at_level(logging.INFO):
        rows = training_rows(corpus, data, seed=0)
    assert "Left out 1 of 91 conversations" in caplog.text
    count = int(caplog.text.split("Packed rows: ")[1].split(".")[0])
    seen = []
    for row in map(rows.__getitem__, range(count)):
        starts = np.flatnonzero(row.positions[: row.lengths] == 0)[1:]
        parts = (
            np.split(a[: row.lengths + 1], starts) for a in (row.tokens, np.append(0, row.has_loss))
        )
        seen += [(a.tolist(), b.tolist()) for a, b in zip(*parts, strict=True)]
    held_out = tokenizer.decode(corpus.tokens[corpus.domains[0].boundary :].tolist())
    trained = [own for own in records + records[:30] if f"{own['prompt']}\n" not in held_out]
    assert 76 <= len(trained) <= 84
    expected = (examples_of(read_conversation(own, ""), tokenizer)[0] for own in trained)
    assert sorted(seen) == sorted((a.tolist(), b.tolist()) for a, b in expected)


@hypothesis.given(strategies.lists(strategies.integers(1, 20), max_size=40))
def test_packing_loses_nothing_and_leaves_no_two_rows_that_would_fit_in_one(lengths):
    rows = best_fit(np.array(lengths, int), 20)
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    filled = sorted(sum(lengths[number] for number in row) for row in rows)
    assert max(filled, default=0) <= 20
    assert len(filled) < 2 or filled[0] + filled[1] > 20
