"""Text to tokens: UTF-8 bytes, or any Hugging Face tokenizer."""

import functools
import hashlib
import os
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Protocol

import numpy as np

from moe_jax.errors import InputError, first_line, import_extra


class Tokenizer(Protocol):
    vocab_size: int
    separator: int  # The token that ends a document.
    opening: list[int]  # The token that every text begins with, if there is one.
    special_ids: dict[str, int | None]  # As a Hugging Face config names them.

    @property
    def fingerprint(self) -> str:
        """Changes when the tokens of some text would."""

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Plain text. One that spells out a special token stays text."""

    def encode_prompt(self, text: str) -> list[int]:
        """With the opening token, and with special tokens that the text spells out."""

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """A conversation, up to where the assistant's answer begins."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens. Half of a character reads as U+FFFD."""

    def spell(self, token: int) -> str:
        """One token as it reads within a text, even a special one."""

    def save(self, folder: Path) -> None:
        """Writes what a run needs to find this tokenizer again."""

    def export(self, folder: Path) -> None:
        """Writes files that transformers loads."""


_NO_TEMPLATE = "the model's tokenizer has no chat template; give a plain prompt"


def _check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid UTF-8 text") from None
    return text


def _as_list(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):  # Each character would silently become a text of its own.
        raise TypeError("encode takes a list of texts, not one string")
    return list(texts)


class ByteTokenizer:
    """A token is a byte. 255, which UTF-8 never uses, ends a document."""

    vocab_size, separator, fingerprint = 256, 255, "bytes"

    def __init__(self) -> None:
        self.opening: list[int] = []
        self.special_ids: dict[str, int | None] = {}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in _as_list(texts)]

    def encode_prompt(self, text: str) -> list[int]:
        return list(_check_text(text).encode())

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        raise InputError(_NO_TEMPLATE)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < self.separator).decode(errors="replace")

    def spell(self, token: int) -> str:
        return self.decode([token])

    def save(self, folder: Path) -> None:
        """There is nothing to save."""

    def export(self, folder: Path) -> None:
        tokenizers, end = import_extra("tokenizers", "hf"), "<|endoftext|>"
        # Byte-level tokenizers write a byte as itself if it prints, or else as the next from 256.
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        spare = (letter for letter in letters if ord(letter) > 255)
        names = [chr(byte) if chr(byte) in letters else next(spare) for byte in range(255)]
        inner = tokenizers.Tokenizer(
            tokenizers.models.BPE(dict(zip([*names, end], range(256), strict=True)), [])
        )
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        _transformers().PreTrainedTokenizerFast(
            tokenizer_object=inner, eos_token=end
        ).save_pretrained(folder)


def _transformers() -> ModuleType:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # We need no PyTorch.
    if os.environ.get("USE_TORCH") == "0" and "torch" not in sys.modules:
        # transformers 5 no longer reads that variable, but it looks for PyTorch only once.
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import_extra("transformers", "hf").is_torch_available()
        finally:
            del sys.modules["torch"]
    return import_extra("transformers", "hf")


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        transformers = _transformers()
        try:
            self._inner = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # The hub, the network and each parser raise their own kinds.
            if Path(name).is_dir():
                cause = "the folder has no tokenizer that loads"
            elif name.startswith((".", "/")) and not Path(name).exists():
                cause = "no such folder"
            else:
                cause = first_line(error)
            raise InputError(f"cannot load the tokenizer {name}: {cause}") from None
        inner = self._inner
        ends = [
            i for i in (inner.eos_token_id, inner.sep_token_id, inner.bos_token_id) if i is not None
        ]
        if not ends:
            raise InputError(f"the tokenizer {name} has no token to end a document with")
        self.vocab_size: int = max(inner.get_vocab().values()) + 1
        self.separator: int = ends[0]
        self._spelled = functools.cache(self._spell)
        self.special_ids = {key: getattr(inner, key) for key in ("bos_token_id", "pad_token_id")}
        self.opening: list[int] = [i for i in inner.encode("")[:1] if i == inner.bos_token_id]

    @functools.cached_property
    def fingerprint(self) -> str:
        inner = self._inner
        rules = (
            inner.backend_tokenizer.to_str() if inner.is_fast else sorted(inner.get_vocab().items())
        )
        return hashlib.sha256(f"{self.separator}{rules}".encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._inner(
            _as_list(texts),
            add_special_tokens=False,
            split_special_tokens=True,
            return_attention_mask=False,
            verbose=False,
        )
        return [np.array(ids, np.uint32) for ids in encoded["input_ids"]]

    def _with_special_tokens(self, text: str) -> list[int]:
        return self._inner.encode(_check_text(text), add_special_tokens=False, verbose=False)

    def encode_prompt(self, text: str) -> list[int]:
        tokens = self._with_special_tokens(text)
        return tokens if tokens[:1] == self.opening else self.opening + tokens

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if not self._inner.chat_template:
            raise InputError(_NO_TEMPLATE)
        if not all(isinstance(m.get(key), str) for m in messages for key in ("role", "content")):
            raise InputError("each message needs a role and a content, both strings")
        # A message that spelled out special tokens could pose as another speaker. So a mark
        # breaks them up while the template's own are found.
        added = self._inner.added_tokens_decoder.values()
        names = sorted((token.content for token in added if token.special), key=len, reverse=True)
        special, mark = "|".join(map(re.escape, names)) or "(?!)", secrets.token_hex(8)

        def broken(text: str) -> str:
            return re.sub(special, lambda found: mark.join(found[0]), _check_text(text))

        safe = [{**m, "role": broken(m["role"]), "content": broken(m["content"])} for m in messages]
        try:  # transformers renders it in Jinja's sandbox.
            text = self._inner.apply_chat_template(safe, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template may raise anything.
            raise InputError(
                f"the chat template refused the messages: {first_line(error)}"
            ) from None
        if mark not in text:
            return self._with_special_tokens(text)
        tokens: list[int] = []
        for index, part in enumerate(re.split(f"({special})", text)):
            plain = [part.replace(mark, "")]
            tokens += (
                self._with_special_tokens(part) if index % 2 else self.encode(plain)[0].tolist()
            )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def spell(self, token: int) -> str:
        return self._spelled(token)

    def _spell(self, token: int) -> str:
        # Some tokenizers drop the space that a text begins with.
        alone, second = (
            self._inner.decode([self.separator, *rest], clean_up_tokenization_spaces=False)
            for rest in ([], [token])
        )
        return second[len(alone) :]

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)

    export = save


def load_tokenizer(name: str) -> Tokenizer:
    """`bytes`, or a Hugging Face tokenizer's hub name or folder."""
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)
