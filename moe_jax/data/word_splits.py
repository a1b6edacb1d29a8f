"""How each tokenizer that llama.cpp knows by name splits a text, before its merges are applied.

A GGUF file has only that name. The patterns are those of each model's own `tokenizer.json`.
"""

GPT2_WORDS = "GPT-2's words"
SINGLE_DIGITS = "single digits"

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _words(digits: str, marks: str = "") -> str:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    signs = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return "|".join([_ENDINGS, rf"[^\r\n\p{{L}}\p{{N}}]?{letter}+", digits, signs, _SPACES])


def _cased_words(digits: str, ending: str = "") -> str:
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [f"{lead}{upper}*{lower}+{ending}", f"{lead}{upper}+{lower}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


SPLITS = {
    "gpt-2": (GPT2_WORDS,),
    "smollm": (SINGLE_DIGITS, GPT2_WORDS),
    "qwen2": (_words(r"\p{N}"),),
    "qwen35": (_words(r"\p{N}", marks=r"\p{M}"),),
    "llama-bpe": (_words(_UP_TO_THREE_DIGITS),),
    "tekken": (_cased_words(r"\p{N}"),),
    "gpt-4o": (_cased_words(_UP_TO_THREE_DIGITS, f"{_ENDINGS}?"),),
    "deepseek-llm": (
        "[\r\n]",
        rf"\s?[{_CASED_LETTERS}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        SINGLE_DIGITS,
    ),
    "deepseek-v3": (
        _UP_TO_THREE_DIGITS,
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
        "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ),
}
OTHER_NAMES = {
    **dict.fromkeys(("olmo", "mpt"), "gpt-2"),
    **dict.fromkeys(("refact", "starcoder"), "smollm"),
    "deepseek-r1-qwen": "qwen2",
    **dict.fromkeys(("llama3", "llama-v3", "glm4"), "llama-bpe"),
}
TAKE_WHOLE_WORDS = ("llama-bpe", "tekken", "gpt-4o")  # If one is a token.

# These go by a file's own name for its splits.
BEGIN_WITH_BOS = ("llama-bpe", "llama3", "llama-v3", "tekken")  # Unless it says otherwise.
NORMALISED = ("qwen2", "qwen35", "deepseek-r1-qwen", "olmo", "mpt")  # By NFC.
