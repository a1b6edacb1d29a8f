"""A tokenizer from a GGUF file's metadata, as the `tokenizers` library would have had it."""

from collections.abc import Sequence

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from moe_jax.data import word_splits
from moe_jax.data.word_splits import GPT2_WORDS, SINGLE_DIGITS, SPLITS
from moe_jax.errors import InputError, require
from moe_jax.schema import Fields

# A file names one EOS token, and llama.cpp knows the others by their text.
_ENDS = {
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "</s>",
    "<|return|>",
    "<|call|>",
    "<turn|>",
    "<|tool_response>",
}
_SPECIAL_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SPACE = "▁"


def _own_keys(metadata: Fields) -> Fields:
    prefix = "tokenizer.ggml."
    own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    return _SENTENCEPIECE_IDS | own if own.get("model") == "llama" else own


def has_tokenizer(metadata: Fields) -> bool:
    return "tokens" in _own_keys(metadata)


def end_tokens(metadata: Fields) -> list[int]:
    own = _own_keys(metadata)
    named = [own[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in own]
    pairs = enumerate(zip(own.get("tokens", ()), own.get("token_type", ()), strict=False))
    markers = (TokenType.CONTROL, TokenType.USER_DEFINED)
    known = {text: n for n, (text, kind) in pairs if kind in markers and text in _ENDS}
    # In the Harmony format, it ends only one message of an answer.
    goes_on = known.get("<|end|>") if "<|return|>" in known else None
    return [token for token in dict.fromkeys([*named, *known.values()]) if token != goes_on]


def _split(rule: str) -> pre_tokenizers.PreTokenizer:
    if rule == SINGLE_DIGITS:
        return pre_tokenizers.Digits(individual_digits=True)
    return pre_tokenizers.Split(tokenizers.Regex(rule), "isolated")


def _byte_level(own: Fields, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """And whether it begins a text with BOS by default."""
    name = str(word_splits.OTHER_NAMES.get(own["pre"], own["pre"]))
    require(name in SPLITS, f"its way of splitting words, {name!r}, is not known")
    pairs = (tuple(merge.split(" ")) for merge in own["merges"])
    merges = [pair for pair in pairs if "".join(pair) in vocabulary]
    takes_whole_words = name in word_splits.TAKE_WHOLE_WORDS
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=takes_whole_words))
    if own["pre"] in word_splits.NORMALISED:
        inner.normalizer = normalizers.NFC()
    splits = [_split(rule) for rule in SPLITS[name] if rule != GPT2_WORDS]
    as_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=GPT2_WORDS in SPLITS[name]
    )
    inner.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    inner.decoder = decoders.ByteLevel()
    return inner, own["pre"] in word_splits.BEGIN_WITH_BOS


def _merges_by_score(vocabulary: dict[str, int], scores: Sequence[float]) -> list[tuple[str, ...]]:
    """SentencePiece merges the pair whose result has the highest score."""
    in_order = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    pairs = ((token[:cut], token[cut:]) for token in in_order for cut in range(1, len(token)))
    return [pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary]


def _sentencepiece(own: Fields, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    plain = {t: n for t, n in vocabulary.items() if own["token_type"][n] == TokenType.NORMAL}
    if own["model"] == "gemma4":
        merges = [tuple(merge.split(" ")) for merge in own["merges"]]
    else:
        merges = _merges_by_score(plain, own["scores"])
    unknown = own["tokens"][own["unknown_token_id"]]
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    adds_space = own.get("add_space_prefix", True)
    prefix = [normalizers.Prepend(_SPACE)] if adds_space else []
    inner.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1 if adds_space else 0)])
    return inner, True


def tokenizer_arguments(metadata: Fields) -> Fields:
    """For transformers' `PreTrainedTokenizerFast`."""
    own = _own_keys(metadata)
    kinds = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece}
    if own.get("model") not in kinds:
        raise InputError(f"its kind, {own.get('model')!r}, is not known")
    tokens = own["tokens"]
    types = own["token_type"]
    vocabulary = {text: number for number, text in enumerate(tokens)}
    inner, adds_bos = kinds[own["model"]](own, vocabulary)
    special = (TokenType.CONTROL, TokenType.UNKNOWN)
    inner.add_tokens([
        tokenizers.AddedToken(text, special=kind in special, normalized=False)
        for text, kind in zip(tokens, types, strict=True)
        if kind in special or kind == TokenType.USER_DEFINED
    ])  # fmt: skip
    ids = {ours: own.get(f"{theirs}_token_id") for ours, theirs in _SPECIAL_NAMES.items()}
    arguments = {f"{name}_token": tokens[n] for name, n in ids.items() if n is not None}
    if own.get("add_bos_token", adds_bos):
        bos = (arguments["bos_token"], ids["bos"])
        inner.post_processor = processors.TemplateProcessing(
            ["bos", "$A"], special_tokens=[{"id": "bos", "ids": [bos[1]], "tokens": [bos[0]]}]
        )
    prefix = "tokenizer.chat_template"
    templates = {
        key.removeprefix(prefix).lstrip(".") or "default": value
        for key, value in metadata.items()
        if key == prefix or key.startswith(f"{prefix}.")
    }
    template = templates["default"] if list(templates) == ["default"] else templates or None
    return arguments | {"tokenizer_object": inner, "chat_template": template}
