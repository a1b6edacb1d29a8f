import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_jax.config import DataConfig
from moe_jax.data import load_tokenizer, open_corpus
from moe_jax.inference.generator import Completion, Generator
from moe_jax.workflows.augment import split_passages


@pytest.fixture
def corpus(tmp_path):
    for domain, count in (("common", 300), ("rare", 30)):
        (tmp_path / domain).mkdir()
        lines = (json.dumps({"text": f"{domain} 文 {i}"}) for i in range(count))
        (tmp_path / domain / "a.jsonl").write_text("\n".join(lines))
    return tmp_path


def records(folder):
    return list(map(json.loads, (folder / "model-written.jsonl").read_text("utf-8").splitlines()))


def test_back_translation_is_marked_spares_held_out_text_and_resumes(
    corpus, model_folder, command, monkeypatch
):
    def translate(_self, chats, **_options):
        """A random model cannot translate, so this one wraps the text in the language's name."""
        asks = [chat[0]["content"].split("\n\n") for chat in chats]
        texts = [f"{ask.split()[5]}({text})" for ask, text in asks]
        return [
            Completion(text, [], "length" if text == "French.(rare 文 7)" else "stop")
            for text in texts
        ]

    monkeypatch.setattr(Generator, "generate", translate)
    data, out = DataConfig(path=str(corpus), validation_fraction=0.3), corpus / "more"
    before = open_corpus(data, load_tokenizer("bytes"))
    _, start, boundary, _ = before.domains[1]
    training = set(map(bytes.decode, bytes(before.tokens[start:boundary]).split(b"\xff")[:-1]))
    assert "rare 文 7" in training
    assert len(training) < 28

    flags = [
        "augment",
        f"--model={model_folder}",
        f"--data={corpus}",
        f"--out={out}",
        "--via=French",
        "--validation_fraction=0.3",
    ]
    assert command(*flags, "--max_passages=5")[0] == 0
    with (out / "model-written.jsonl").open("a") as file:
        file.write('{"id": "cut off')
    assert "1 were dropped" in command(*flags)[1]
    expected = [f"English.(French.({text}))" for text in training - {"rare 文 7"}]
    assert sorted(record["text"] for record in records(out)) == sorted(expected)
    assert all(r["model_written"] is True and r["domain"] == "rare" for r in records(out))
    assert [d.name for d in open_corpus(data, load_tokenizer("bytes")).domains] == [
        "common",
        "more",
        "rare",
    ]


def test_restyling_through_a_real_template_and_engine(
    corpus, model_folder, command, tmp_path_factory
):
    out = tmp_path_factory.mktemp("out")
    flags = [
        "augment",
        f"--model={model_folder}",
        f"--data={corpus}",
        "--style=plainly",
        "--temperature=9",
    ]
    status, output, _ = command(*flags, f"--out={out}", "--copies=2")
    assert (status, output.startswith(f"Wrote {len(records(out))} ")) == (0, True)
    assert {record["method"] for record in records(out)} == {"restyled plainly"}
    for folder in (corpus / "rare", corpus / "rare" / "more", corpus):
        assert command(*flags, f"--out={folder}")[0] == 2


@given(st.lists(st.sampled_from(["word " * 30, "字" * 500, ". ", "\n", "\n\n"]), max_size=20))
def test_passages_are_bounded_and_lose_nothing(parts):
    passages = split_passages("".join(parts))
    assert "".join(passages) == "".join(parts)
    assert max(map(len, passages)) <= 800
