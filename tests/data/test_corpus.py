import gzip
import json
import lzma
import os
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import corpus_of, documents, write

from moe_jax.config import DataConfig
from moe_jax.data import corpus as corpus_module
from moe_jax.data import json_records, load_tokenizer, open_corpus
from moe_jax.errors import InputError

TEXTS = ["first\nline two\n", "naïve 汉字 😀", "third"]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("A.JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n").replace('"text"', '"Text"')),
        ("a.json", LINES.rstrip() + '\n{"text": null}\n{"text": ""}'),
        ("a.jsonl.GZ", gzip.compress(LINES.encode(), mtime=0)),
        ("a.jsonl.xz", lzma.compress(LINES.encode())),
        ("a.ndjson.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)),
    ],
    ids=lambda value: value if value[:1] in ("a", "A") else "",
)
def test_json_lines_as_people_save_them(tmp_path, name, content):
    assert documents(corpus_of(write(tmp_path, {name: content}) / name).tokens) == TEXTS


def test_text_with_a_byte_order_mark_and_crlf_equals_clean_text(tmp_path):
    write(tmp_path, {"a.txt": "é\n\nb\n", "b.txt": "\ufeffé\r\n\r\nb\r\n"})
    assert documents(corpus_of(tmp_path).tokens) == ["é\n\nb\n"] * 2


def test_json_files_in_a_folder_are_records_or_source_by_their_content(tmp_path):
    source = '{\n  "text": "a setting"\n}\n'
    write(tmp_path, {"a.json": LINES, "b.json": '{"text": "alone"}', "c.json": source})
    assert documents(corpus_of(tmp_path).tokens) == [*TEXTS, "alone", source]


def test_an_exclusion_must_match_something(tmp_path):
    write(tmp_path, {"a/x.txt": "x", "b [1].txt": "b", "c.txt": "c"})
    assert documents(corpus_of(tmp_path, exclude=("./a/", "b [1].txt")).tokens) == ["c"]
    with pytest.raises(InputError, match="'a,c' matches no name or path"):
        corpus_of(tmp_path, exclude=("a,c",))


def test_parquet(tmp_path):
    pq.write_table(pa.table({"n": range(4), "Body": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert documents(corpus_of(tmp_path, text_field="body").tokens) == TEXTS


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_hugging_face_datasets(tmp_path):
    import datasets

    write(tmp_path, {"repo/train.jsonl": LINES, "repo/test.jsonl": '{"text": "other"}'})
    assert documents(corpus_of(f"hf:{tmp_path}/repo").tokens) == TEXTS
    assert documents(corpus_of(f"hf:{tmp_path}/repo::test").tokens) == ["other"]
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path / "saved")
    assert documents(corpus_of(tmp_path / "saved").tokens) == TEXTS
    with pytest.raises(InputError, match="cannot load the dataset"):
        corpus_of(f"hf:{tmp_path}/repo::nothing")


def test_subfolders_are_domains_and_only_text_is_read(tmp_path):
    files = {"top.md": "t", "code/a.py": "a", "code/deep/b.json": "{}", "prose/c": "c"}
    unread = ["code/x.PNG", ".git/config", "code/skip.log", "run/.moe-jax.lock", "run/notes.txt"]
    root = write(tmp_path / "root", files | dict.fromkeys(unread, b"\x89\0"))
    (root / "linked").symlink_to(write(tmp_path / "elsewhere", {"d.txt": "d"}))
    (root / "code" / "loop").symlink_to(root)
    os.mkfifo(root / "pipe")
    corpus = corpus_of(root, exclude=("*.log",))
    found = {d.name: documents(corpus.tokens[d.start : d.end]) for d in corpus.domains}
    assert found == {"root": ["t"], "code": ["a", "{}"], "linked": ["d"], "prose": ["c"]}


def test_the_default_corpus_is_code_and_prose():
    corpus = open_corpus(DataConfig(), load_tokenizer("bytes"))
    code, prose = (bytes(corpus.tokens[d.start : d.end]) for d in corpus.domains)
    assert [d.name for d in corpus.domains] == ["code", "prose"]
    assert b"def namedtuple(" in code
    assert b'The "assert" statement' in prose
    assert b'The "assert" statement' not in code


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no text"),
        ({"a.txt": ""}, "holds no text"),
        ({"a.txt": "café".encode("latin-1")}, "a.txt is not UTF-8"),
        ({"a.txt": "text".encode("utf-16-le")}, "a.txt is not UTF-8"),
        ({"a.jsonl": LINES + "{oops\n"}, "line 4 is not a JSON object"),
        ({"a.jsonl": "[" * 100_000}, "line 1 is not a JSON object"),
        (
            {"a.jsonl": '{"body": "x"}'},
            r"no field 'text' \(data.text_field\) and no conversation; it has \['body'\]",
        ),
        ({"a.jsonl": '{"text": 3}'}, "holds int, not a string"),
        ({"a.jsonl": '{"text": "\\ud800"}'}, "line 1 holds half"),
        ({"a.parquet": "not parquet"}, "cannot read .*a.parquet"),
        ({"a.txt.gz": gzip.compress(bytes(range(32, 127)) * 9)[:-30]}, "cannot read .*a.txt.gz"),
    ],
)
def test_unusable_corpora_are_refused_by_name(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        corpus_of(write(tmp_path, files))


def test_missing_files_and_overlong_lines_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="is no file or folder"):
        corpus_of(tmp_path / "absent")
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARS", 20)
    with pytest.raises(InputError, match="line 1 is over the limit of 20"):
        corpus_of(write(tmp_path, {"a.jsonl": LINES}))
    (tmp_path / "broken.txt").symlink_to(tmp_path / "absent")
    with pytest.raises(InputError, match=r"cannot read .*broken\.txt"):
        corpus_of(tmp_path)


@pytest.mark.parametrize("count", [20, 2000])
def test_whole_documents_are_held_out(tmp_path, count):
    texts = [f"document {i}" for i in range(count)]
    write(tmp_path, {"a.jsonl": "".join(json.dumps({"text": t}) + "\n" for t in texts)})
    tokens, (domain,), *_ = corpus_of(tmp_path, validation_fraction=0.05)
    trained, held = documents(tokens[: domain.boundary]), documents(tokens[domain.boundary :])
    assert sorted(trained + held) == sorted(texts)
    assert 0.025 <= len(held) / count <= 0.15


def test_copies_of_a_document_stay_on_one_side(tmp_path):
    write(tmp_path, {"a.jsonl": "".join(f'{{"text": "{i % 500}"}}\n' for i in range(2000))})
    tokens, (domain,), *_ = corpus_of(tmp_path, validation_fraction=0.1)
    held = set(documents(tokens[domain.boundary :]))
    assert held
    assert held.isdisjoint(documents(tokens[: domain.boundary]))


@pytest.mark.parametrize("fraction", [0.1, 0.99])
def test_a_single_long_document_gives_its_end_to_validation(tmp_path, fraction):
    text = "".join(f"line {i}\n" for i in range(30_000))
    tokens, (domain,), *_ = corpus_of(write(tmp_path, {"a": text}), validation_fraction=fraction)
    assert documents(tokens) == [text]
    assert domain.boundary == pytest.approx((1 - fraction) * len(text), abs=2)


def test_tokens_are_cached_until_the_text_changes(tmp_path, monkeypatch):
    first = corpus_of(write(tmp_path, {"a.txt": "one"}))
    assert isinstance(first.tokens, np.memmap)
    with monkeypatch.context() as patch:
        patch.delattr(corpus_module, "_tokenise")
        assert corpus_of(tmp_path).digest == first.digest
    second = corpus_of(write(tmp_path, {"a.txt": "two"}))
    assert (documents(first.tokens), documents(second.tokens)) == (["one"], ["two"])
    assert second.digest != first.digest
    os.truncate(second.tokens.filename, 1)
    assert documents(corpus_of(tmp_path).tokens) == ["two"]


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    write(tmp_path, {"a.txt": "no line break " * 4_000_000})
    tracemalloc.start()
    corpus = corpus_of(tmp_path, validation_fraction=0.02)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(corpus.tokens) / 4


def test_a_hugging_face_tokenizer(tmp_path, tokenizer_folder):
    from transformers import AutoTokenizer

    peer, text = AutoTokenizer.from_pretrained(tokenizer_folder), "the cat sat on 汉字"
    tokens = corpus_of(write(tmp_path, {"a": text}), tokenizer_folder).tokens
    assert tokens.dtype == np.uint16
    assert tokens.tolist() == [*peer.encode(text), peer.eos_token_id]
    spelt_out = corpus_of(write(tmp_path, {"a": "a<end>b"}), tokenizer_folder).tokens
    assert peer.eos_token_id not in spelt_out[:-1]
    with pytest.raises(InputError, match=r"cannot load the tokenizer"):
        load_tokenizer(str(tmp_path))
