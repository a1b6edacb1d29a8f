"""Text to tokens: UTF-8 bytes, or any Hugging Face tokenizer."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from moe_jax.errors import InputError, first_line, import_extra


class Tokenizer(Protocol):
    vocab_size: int
    separator: int  # The token that ends a document.
    fingerprint: str  # Changes when the tokens of some text would.

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def save(self, folder: Path) -> None: ...


def _as_list(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):  # Each character would silently become a text of its own.
        raise TypeError("encode takes a list of texts, not one string")
    return list(texts)


class ByteTokenizer:
    """A token is a byte. 255, which UTF-8 never uses, ends a document."""

    vocab_size, separator, fingerprint = 256, 255, "bytes"

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in _as_list(texts)]

    def save(self, folder: Path) -> None:
        """There is nothing to save."""


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # We need no PyTorch.
        transformers = import_extra("transformers", "hf")
        try:
            self._inner = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # The hub, the network and each parser raise their own kinds.
            if Path(name).is_dir():
                cause = "the folder has no tokenizer that loads"
            elif name.startswith((".", "/")) and not Path(name).exists():
                cause = "no such folder"
            else:
                cause = first_line(error)
            raise InputError(f"cannot load data.tokenizer {name}: {cause}") from None
        inner = self._inner
        ends = [
            i for i in (inner.eos_token_id, inner.sep_token_id, inner.bos_token_id) if i is not None
        ]
        if not ends:
            raise InputError(f"data.tokenizer {name} has no token to end a document with")
        vocab = inner.get_vocab()
        self.vocab_size: int = max(vocab.values()) + 1
        self.separator: int = ends[0]
        rules = inner.backend_tokenizer.to_str() if inner.is_fast else repr(sorted(vocab.items()))
        self.fingerprint = hashlib.sha256(f"{self.separator}{rules}".encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._inner(
            _as_list(texts),
            add_special_tokens=False,
            split_special_tokens=True,  # A text that spells out a special token stays text.
            return_attention_mask=False,
            verbose=False,
        )
        return [np.array(ids, np.uint32) for ids in encoded["input_ids"]]

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)


def load_tokenizer(name: str) -> Tokenizer:
    """`bytes`, or a Hugging Face tokenizer's hub name or folder."""
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)
