"""A tokenizer as GGUF's metadata. llama.cpp has its own code for each kind of tokenizer."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from gguf import TokenType

from moe_jax.data import Tokenizer
from moe_jax.data.word_splits import GPT2_WORDS, SINGLE_DIGITS, SPLITS, TAKE_WHOLE_WORDS
from moe_jax.errors import require
from moe_jax.files import Json, read_json
from moe_jax.schema import Fields

_NAMES = {splits: name for name, splits in SPLITS.items()}
_UNUSED_MERGE = "ÿ ÿ"  # llama.cpp needs at least one. This is of the byte 255, which UTF-8 lacks.
_A_SPACE = {"String": " "}
_UNKNOWN = "llama.cpp has no tokenizer like this model's"


def _steps(part: Json | None, key: str) -> list[Json]:
    """Of a normalizer or a pre-tokenizer, which may be a sequence of others."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    return [step for inner in part[key] for step in _steps(inner, key)]


def _split_of(step: Json) -> str | None:
    """How a step of a pre-tokenizer splits a text, or None if it does not."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return GPT2_WORDS if step["use_regex"] else None
        case {"type": "Digits", "individual_digits": True}:
            return SINGLE_DIGITS
        case {
            "type": "Split",
            "behavior": "Isolated",
            "invert": False,
            "pattern": {"Regex": regex},
        }:
            return regex
    return step["type"]


def _byte_level(definition: Json) -> Fields:
    splits = map(_split_of, _steps(definition["pre_tokenizer"], "pretokenizers"))
    name = _NAMES.get(tuple(filter(None, splits)))
    require(name, f"{_UNKNOWN}, which splits words in its own way")
    takes_whole_words = bool(definition["model"].get("ignore_merges"))
    require(takes_whole_words == (name in TAKE_WHOLE_WORDS), f"{_UNKNOWN}, with its ignore_merges")
    normalizers = {step["type"] for step in _steps(definition["normalizer"], "normalizers")}
    require(normalizers <= {"NFC"}, f"{_UNKNOWN}, which normalises the text")
    merges = [" ".join(pair) for pair in definition["model"]["merges"]]
    return {"model": "gpt2", "pre": name, "merges": merges or [_UNUSED_MERGE]}


def _sentencepiece(definition: Json, tokens: list[str]) -> Fields:
    """llama.cpp merges the pair whose result has the highest score."""
    steps = _steps(definition["normalizer"], "normalizers")
    splits = _steps(definition["pre_tokenizer"], "pretokenizers")
    if any(step.get("pattern") == _A_SPACE for step in steps):  # None is then left to split at.
        splits = [step for step in splits if step.get("pattern") != _A_SPACE]
    steps += splits
    is_plain = all(
        s["type"] in ("Prepend", "Replace", "Metaspace") and not s.get("split") for s in steps
    )
    require(is_plain, f"{_UNKNOWN}, which normalises or splits the text")
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(definition["model"]["merges"]):
        ranks.setdefault("".join(pair), rank)
    return {
        "model": "llama",
        "scores": [-float(ranks.get(token, 1e9)) for token in tokens],
        "add_space_prefix": any(
            step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never"
            for step in steps
        ),
    }


def _tokens(definition: Json, size: int) -> tuple[list[str], list[int]]:
    """Each token's text and type. A model's vocabulary may be larger than its tokenizer's."""
    model = definition["model"]
    tokens = [f"[PAD{number}]" for number in range(size)]
    types = [TokenType.UNUSED] * size
    byte_names = {f"<0x{byte:02X}>" for byte in range(256)} if model["byte_fallback"] else set()
    for text, number in model["vocab"].items():
        tokens[number] = text
        types[number] = TokenType.BYTE if text in byte_names else TokenType.NORMAL
    for added in definition["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return tokens, list(map(int, types))


def _definition(tokenizer: Tokenizer) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.export(Path(folder))
        file = Path(folder, "tokenizer.json")
        require(file.exists(), f"{_UNKNOWN}, which has no tokenizer.json")
        return read_json(file)


def vocabulary_metadata(tokenizer: Tokenizer, size: int, end_tokens: Sequence[int]) -> Fields:
    """Refuses a tokenizer that llama.cpp would apply in another way."""
    definition = _definition(tokenizer)
    require(definition["model"]["type"] == "BPE", f"{_UNKNOWN}, which is not BPE")
    tokens, types = _tokens(definition, size)
    is_sentencepiece = definition["model"]["byte_fallback"]
    values = _sentencepiece(definition, tokens) if is_sentencepiece else _byte_level(definition)
    bos = tokenizer.special_ids.get("bos_token_id")
    values |= {
        "tokens": tokens,
        "token_type": types,
        "bos_token_id": tokenizer.separator if bos is None else bos,
        "eos_token_id": tokenizer.separator,
        "add_bos_token": bool(tokenizer.bos),
    }
    other_ends = [token for token in end_tokens if token != tokenizer.separator and token < size]
    require(len(other_ends) <= 2, "a GGUF file holds at most three EOS tokens")
    values |= dict(zip(("eot_token_id", "eom_token_id"), other_ends, strict=False))
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    for name, source in tokenizer.chat_template.sources.items() if tokenizer.chat_template else ():
        metadata["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = source
    return metadata
