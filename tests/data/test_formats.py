"""Tables, JSON arrays, splits and special tokens: the text that is read is what the user meant."""

import csv
import io
import json
import logging

import pytest
from corpora import corpus_of, documents, sides, write
from hypothesis import given
from hypothesis import strategies as st

from moe_jax.config import DataConfig
from moe_jax.data import load_tokenizer
from moe_jax.data.readers import read_documents
from moe_jax.data.windows import read_windows
from moe_jax.errors import InputError

TEXTS = ['first, "quoted"\nline two', "naïve; 汉字\t😀", "third"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def table(texts, separator=","):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("id", "Text"), *enumerate(texts)])
    return file.getvalue()


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


SAVED = {
    "indented.json": json.dumps(RECORDS, indent=2),
    "one_line.json": json.dumps(RECORDS),
    "strings.json": "\ufeff" + json.dumps(TEXTS, indent=1).replace("\n", "\r\n"),
    "misnamed.jsonl": json.dumps(RECORDS),
    "commas.csv": table(TEXTS),
    "tabs.csv": table(TEXTS, "\t"),
    "tabs.TSV": table(TEXTS, "\t"),
    "excel.csv": "\ufeffsep=;\r\n" + table(TEXTS, ";") + ";\r\n\r\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_each_record_is_a_document_alone_or_in_a_folder(tmp_path, name):
    write(tmp_path, {name: SAVED[name]})
    assert documents(corpus_of(tmp_path / name).tokens) == TEXTS
    assert documents(corpus_of(tmp_path).tokens) == TEXTS


@given(st.lists(st.text('ab,;"\n ', min_size=1), min_size=1), st.sampled_from(",;\t"))
def test_any_table_that_the_csv_module_writes_is_read_back(tmp_path_factory, texts, separator):
    file = tmp_path_factory.getbasetemp() / "table.csv"
    file.write_bytes(table(texts, separator).encode())
    assert ["".join(pieces) for pieces in read_documents(file, "text", True)] == texts


def test_an_array_is_read_across_buffers(tmp_path):
    texts = [f"{number} " * (number % 300) + "." for number in range(1000)] + ["long " * 10**5]
    write(tmp_path, {"a.json": json.dumps([{"text": text} for text in texts])})
    assert documents(corpus_of(tmp_path).tokens) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("n.csv", "x,y\n1,2\n", r"n.csv has no field 'text' .* it has \['x', 'y'\]"),
        ("a.csv", "id,text\n1,one, two\n", "row 2 has 3 cells, and its header 2"),
        ("a.csv", 'id,text\n1,"open\n2,next\n', "row 2: unexpected end"),
        ("a.csv", "text,text\na,b\n", "more than one column"),
        ("a.json", '[{"text": "a"}, {"text": "b"', "item 2 is not valid JSON"),
        ("a.json", '[{"text": "a"}] [{"text": "b"}]', "goes on after its array"),
        ("a.json", '{\n"data": [{"text": "a"}]}', "records within something"),
        ("a.json", '{\n"data": [{"meta": {}, "text": "a"}]}', "records within something"),
        ("a.json", '{\n"text": ["a", "b"]}', "records within something"),
        ("a.csv", "id,text,label\n1,Hello, world,\n", "row 2 has 4 cells"),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tplain\n3\tshut"\n', "seems to take in the next rows"),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        corpus_of(write(tmp_path, {name: content}))


LAYOUTS = {
    "files": ("train.jsonl", "validation.jsonl", "test.jsonl"),
    "folders": ("train/a.jsonl", "dev/a.jsonl", "test/a.jsonl"),
    "shards": tuple(f"data/{s}-00000-of-00001.jsonl" for s in ("train", "validation", "test")),
    "text and twins": ("wiki.train.jsonl", "wiki.valid.jsonl", "wiki.test.jsonl"),
    "suffixes": ("wiki_train.jsonl", "wiki_val.jsonl", "wiki_eval.jsonl"),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_are_those_that_datasets_finds(tmp_path, layout, caplog):
    import datasets

    texts = lines("learn one", "learn two"), lines("check"), lines("final")
    write(tmp_path, dict(zip(LAYOUTS[layout], texts, strict=True)))
    theirs = datasets.load_dataset(str(tmp_path))
    with caplog.at_level(logging.INFO, "moe_jax"):
        trained, held_out = sides(corpus_of(tmp_path, validation_fraction=0.02))
    assert trained == list(theirs["train"]["text"])
    assert held_out == list(theirs["validation"]["text"])
    assert f"test: {LAYOUTS[layout][2]}" in caplog.text
    assert documents(corpus_of(tmp_path).tokens) == trained
    assert len(documents(corpus_of(tmp_path, splits=False).tokens)) == 4


def test_scoring_tells_splits_apart_and_fitting_leaves_held_out_ones_aside(tmp_path):
    write(tmp_path, {"web/train.jsonl": lines("learn"), "web/test.jsonl": lines("final")})

    def read(purpose):
        windows = read_windows(
            DataConfig(path=str(tmp_path)), load_tokenizer("bytes"), 16, None, purpose
        )
        return {window.domain: bytes(window.tokens) for window in windows}

    assert read("scoring") == {"web/train": b"learn", "web/test": b"final"}
    assert read("training") == read("tenants") == {"web": b"learn"}


def test_source_code_has_no_splits(tmp_path):
    files = {"train.py": "a", "test_model.py": "b", "test/helpers.py": "c", "eval.sh": "d"}
    assert sorted(documents(corpus_of(write(tmp_path, files)).tokens)) == list("abcd")


def test_a_splits_word_in_an_ordinary_name_changes_nothing(tmp_path):
    names = "night-train.txt", "blood-test.txt", "emma.txt", "dev.to/a.txt", "x/dev-notes.md"
    assert len(documents(corpus_of(write(tmp_path, {n: n for n in names})).tokens)) == 5


@pytest.mark.parametrize("pattern", ["{}.en", "wiki.{}.raw", "web_{}/a.txt"])
def test_plain_text_has_splits_too(tmp_path, pattern):
    write(tmp_path, {pattern.format(split): split for split in ("train", "valid", "test")})
    assert sides(corpus_of(tmp_path, validation_fraction=0.02)) == (["train"], ["valid"])


def test_a_held_out_document_is_not_trained_on_through_a_copy(tmp_path):
    splits = {"train": lines("learn", "check"), "val": lines("check"), "test": lines("final")}
    write(tmp_path, {f"{name}.jsonl": text for name, text in splits.items()})
    write(tmp_path, {"raw/all.jsonl": lines("final", "check")})
    assert sides(corpus_of(tmp_path, validation_fraction=0.02)) == (["learn"], ["check"])


def test_a_validation_split_of_no_domain_is_still_scored(tmp_path):
    write(tmp_path, {"train/web/a.txt": "learn", "validation/a.txt": "check"})
    tokens, domains, *_ = corpus_of(tmp_path, validation_fraction=0.02)
    assert [documents(tokens[d.boundary : d.end]) for d in domains] == [[], ["check"]]


def test_an_eos_that_is_also_the_unknown_token_is_seen(tmp_path, chatml_folder):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(chatml_folder, unk_token="</s>").save_pretrained(tmp_path / "t")
    with pytest.raises(InputError, match="may mean the special token </s>"):
        corpus_of(write(tmp_path / "text", {"a.txt": "One.</s>\nTwo."}), tmp_path / "t")


def test_the_same_text_is_held_out_under_every_tokenizer(tmp_path, tokenizer_folder):
    """`augment` goes by the split in bytes. Here tokens are far denser at one end of the text."""
    write(tmp_path, {"a.txt": "汉字" * 900 + "the cat sat on mat and other words " * 150})
    tokenizer = load_tokenizer(str(tokenizer_folder))
    in_bytes, (domain,), *_ = corpus_of(tmp_path, validation_fraction=0.1)
    expected = bytes(in_bytes[domain.boundary : -1]).decode()
    tokens, (domain,), *_ = corpus_of(tmp_path, tokenizer_folder, validation_fraction=0.1)
    assert tokenizer.decode(tokens[domain.boundary :].tolist()) == expected


def test_a_rendered_chat_has_the_tokens_that_serving_uses(tmp_path, chatml_folder):
    from transformers import AutoTokenizer

    peer = AutoTokenizer.from_pretrained(chatml_folder)
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
    rendered = peer.apply_chat_template(chat, tokenize=False)
    tokens = corpus_of(write(tmp_path, {"a.jsonl": lines(rendered)}), chatml_folder).tokens.tolist()
    assert tokens == [*peer.encode(rendered), peer.eos_token_id]
    assert tokens.count(peer.convert_tokens_to_ids("<|im_end|>")) == 2

    tokenizer = load_tokenizer(str(chatml_folder))
    (window,) = read_windows(DataConfig(path=str(tmp_path)), tokenizer, 999)
    assert window.tokens.tolist() == tokens[:-1]


def test_a_mention_stays_text_and_what_is_unclear_names_the_setting(tmp_path, chatml_folder):
    def count(text, **settings):
        tokens = corpus_of(write(tmp_path, {"a.txt": text}), chatml_folder, **settings).tokens
        return tokens.tolist().count(im_end)

    im_end = load_tokenizer(str(chatml_folder)).encode_prompt("<|im_end|>")[-1]
    assert count("A turn ends with <|im_end|> in ChatML.") == 0
    with pytest.raises(InputError, match=r"set data\.special_tokens=tokens if it does"):
        count("Q: why? A: because<|im_end|>")
    assert count("Q: why? A: because<|im_end|>", special_tokens="tokens") == 1
    assert count("Q: why? A: because<|im_end|>", special_tokens="text") == 0
