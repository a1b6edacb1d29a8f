"""Tokens, offsets, bytes and text agree with each other and with transformers."""

import itertools
import re

import pytest
from servers import serving

from moe_jax.data import load_tokenizer
from moe_jax.inference.text import TextStream
from moe_jax.serving.logprobs import Aligner, Token

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for completions.

PROMPT = "the cat 猫 sat"
OPTIONS = {"model": "m", "max_tokens": 40, "temperature": 1, "seed": 1}


def as_bytes(token):
    if token.startswith("bytes:"):
        return bytes.fromhex("".join(re.findall(r"\\x(..)", token)))
    return token.encode()


def check_echo(client, peer):
    options = OPTIONS | {"prompt": PROMPT, "echo": True, "logprobs": 2}
    (choice,) = client.completions.create(**options).choices
    scores = choice.logprobs
    theirs = peer(PROMPT, return_offsets_mapping=True)
    count = len(theirs["input_ids"])
    assert theirs["input_ids"][0] == peer.bos_token_id
    assert choice.text.startswith(PROMPT)
    assert scores.text_offset[:count] == [start for start, _ in theirs["offset_mapping"]]
    assert scores.text_offset[count] == len(PROMPT)
    assert b"".join(map(as_bytes, scores.tokens)).decode(errors="replace") == choice.text
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)

    chunks = [chunk.choices[0] for chunk in client.completions.create(stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    for field in ("tokens", "text_offset"):
        streamed = itertools.chain(*(getattr(chunk.logprobs, field) for chunk in chunks))
        assert list(streamed) == getattr(scores, field)


def check_chat_bytes(client):
    def create(**more):
        messages = [{"role": "user", "content": PROMPT}]
        answer = client.chat.completions.create(messages=messages, logprobs=True, **OPTIONS, **more)
        data = b"".join(bytes(token.bytes) for token in answer.choices[0].logprobs.content)
        assert data.decode(errors="replace") == answer.choices[0].message.content
        return answer.choices[0].message.content

    whole = create()
    stop = re.findall("[!-~]{2}", whole)[-1]
    assert create(stop=stop) == whole.split(stop)[0]


def test_logprobs_line_up_with_the_text(chatml_folder):
    from transformers import AutoTokenizer

    with serving(chatml_folder, "--max_batch=1") as server:
        check_echo(server.client, AutoTokenizer.from_pretrained(chatml_folder))
        check_chat_bytes(server.client)


def test_bytes_that_finish_the_prompts_last_character_add_no_text():
    tokenizer, data = load_tokenizer("bytes"), "a猫b".encode()
    stream, aligner = TextStream(tokenizer, data[:2]), Aligner(tokenizer, data[:2])
    texts, tokens = [], []
    for byte in data[2:]:
        texts.append(stream.add([byte]))
        tokens += aligner.add(Token(byte), texts[-1], is_last=False, is_eos=False)
    assert b"".join(token.data for token in tokens).decode() == "".join(texts) == "b"
