"""Text to tokens: UTF-8 bytes, or any Hugging Face tokenizer."""

import copy
import functools
import hashlib
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from moe_jax.data.chat import Chat, adapted
from moe_jax.data.chat_template import ChatTemplate
from moe_jax.data.documents import PIECE_CHARS
from moe_jax.errors import InputError, TooLong, first_line, import_extra, require
from moe_jax.gguf_files import find_gguf, names_gguf
from moe_jax.hub import split_revision

_Inner = Any  # A tokenizer of transformers, which is optional.

_NEVER = "(?!)"  # A pattern that matches nothing.


class Tokenizer(Protocol):
    """Any thread may use one."""

    vocab_size: int
    separator: int  # The token that ends a document.
    bos: list[int]  # The BOS token, if every text begins with one.
    special_ids: dict[str, int | None]  # As a Hugging Face config names them.
    special_names: dict[int, str]  # Of all special tokens.
    special_pattern: str  # Matches those names, but for that of the unknown token.

    @property
    def fingerprint(self) -> str:
        """Changes when the tokens of some text would."""

    @property
    def chat_template(self) -> ChatTemplate | None:
        """Its renderer starts at the first use."""

    @property
    def template_fingerprint(self) -> str:
        """Changes when the chat template does."""

    def encode(self, texts: Sequence[str], special_tokens: bool = False) -> list[np.ndarray]:
        """Adds no BOS. A special token that is spelled out stays text, unless `special_tokens`."""

    def encode_prompt(self, text: str, limit: int | None = None) -> list[int]:
        """With BOS, and with the special tokens that the text spells out.

        A text that is far over `limit` tokens raises `TooLong`, before all of it is tokenised.
        """

    def encode_chat(self, chat: Chat, limit: int | None = None) -> list[int]:
        """A conversation, up to where the assistant's answer begins. `limit` is as for a prompt."""

    def render_chat(self, chat: Chat) -> str:
        """The first half of `encode_chat`. All of its texts pass through `as_plain_text`."""

    def encode_rendered(self, text: str, limit: int | None = None) -> list[int]:
        """The second half."""

    def as_plain_text(self, text: str) -> str:
        """Marks any special tokens that it spells out, so `encode_rendered` keeps them as text."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens. Half of a character reads as U+FFFD."""

    def token_bytes(self, token: int, begins_text: bool = False) -> bytes:
        """One token in UTF-8, which may be part of a character. A special one gives its name.

        Some tokenizers drop the space of a token that `begins_text`.
        """

    def definition(self) -> str:
        """The text of its `tokenizer.json`."""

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


@functools.cache
def _byte_letters() -> list[str]:
    """Byte-level tokenizers write a byte as itself if it prints, or else as the next from 256."""
    letters = sorted(import_extra("tokenizers", "hf").pre_tokenizers.ByteLevel.alphabet())
    spare = (letter for letter in letters if ord(letter) > 255)
    return [chr(byte) if chr(byte) in letters else next(spare) for byte in range(256)]


class ByteTokenizer:
    """A token is a byte. 255, which UTF-8 never uses, ends a document."""

    vocab_size = 256
    separator = 255
    fingerprint = "bytes"
    chat_template = None
    template_fingerprint = ""
    special_pattern = _NEVER

    def __init__(self) -> None:
        self.bos: list[int] = []
        self.special_ids: dict[str, int | None] = {}
        self.special_names = {self.separator: "<|endoftext|>"}

    def encode(self, texts: Sequence[str], special_tokens: bool = False) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in _as_list(texts)]

    def encode_prompt(self, text: str, limit: int | None = None) -> list[int]:
        return list(_check_text(text).encode())

    def encode_chat(self, chat: Chat, limit: int | None = None) -> list[int]:
        raise InputError(_NO_TEMPLATE)

    def render_chat(self, chat: Chat) -> str:
        raise InputError(_NO_TEMPLATE)

    encode_rendered = encode_prompt

    def as_plain_text(self, text: str) -> str:
        return text

    def definition(self) -> str:
        raise InputError("a model that reads bytes has no tokenizer.json, which a grammar needs")

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < self.separator).decode(errors="replace")

    def token_bytes(self, token: int, begins_text: bool = False) -> bytes:
        if token < self.separator:
            return bytes([token])
        return self.special_names.get(token, "").encode()

    def save(self, folder: Path) -> None:
        """There is nothing to save."""

    def export(self, folder: Path) -> None:
        tokenizers = import_extra("tokenizers", "hf")
        end = self.special_names[self.separator]
        names = [*_byte_letters()[: self.separator], end]
        inner = tokenizers.Tokenizer(
            tokenizers.models.BPE({name: token for token, name in enumerate(names)}, [])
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


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or _NEVER


def _pretrained(name: str) -> _Inner:
    transformers = _transformers()
    source, revision = (name, None) if Path(name).exists() else split_revision(name)
    try:
        return transformers.AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
    except Exception as error:  # The hub, the network and each parser raise their own kinds.
        if Path(name).is_dir():
            cause = "the folder has no tokenizer that loads"
        elif name.startswith((".", "/")) and not Path(name).exists():
            cause = "no such folder"
        else:
            cause = first_line(error)
        raise InputError(f"cannot load the tokenizer {name}: {cause}") from None


def _from_gguf(name: str) -> _Inner:
    transformers = _transformers()
    gguf_tokenizer = import_extra("moe_jax.data.gguf_tokenizer", "hf")
    header = next(iter(find_gguf(name, download=False).headers.values()))
    try:
        return transformers.PreTrainedTokenizerFast(
            **gguf_tokenizer.tokenizer_arguments(header.metadata)
        )
    except Exception as error:  # A damaged vocabulary may raise anything.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"cannot load the tokenizer in {name}: {cause}") from None


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        self._inner = inner = _from_gguf(name) if names_gguf(name) else _pretrained(name)
        ends = [
            i for i in (inner.eos_token_id, inner.sep_token_id, inner.bos_token_id) if i is not None
        ]
        if not ends:
            raise InputError(f"the tokenizer {name} has no token to end a document with")
        self.vocab_size: int = max(inner.get_vocab().values()) + 1
        self.separator: int = ends[0]
        self.token_bytes = functools.cache(self._token_bytes)
        added = inner.added_tokens_decoder.items()
        self.special_names = {token: entry.content for token, entry in added if entry.special}
        self._any_special = re.compile(f"({_any_of(self.special_names.values())})")
        self._mark = secrets.token_hex(8)
        unknown = {inner.unk_token} - {inner.eos_token, inner.bos_token}  # Granite's is its EOS.
        self.special_pattern = _any_of(set(self.special_names.values()) - unknown)
        self.special_ids = {key: getattr(inner, key) for key in ("bos_token_id", "pad_token_id")}
        self.bos: list[int] = [i for i in inner.encode("")[:1] if i == inner.bos_token_id]

    @functools.cached_property
    def fingerprint(self) -> str:
        inner = self._inner
        rules = (
            inner.backend_tokenizer.to_str() if inner.is_fast else sorted(inner.get_vocab().items())
        )
        return hashlib.sha256(f"{self.separator}{rules}".encode()).hexdigest()

    @functools.cached_property
    def chat_template(self) -> ChatTemplate | None:
        templates = self._inner.chat_template
        sources = templates if isinstance(templates, dict) else {"default": templates}
        if not sources.get("default"):
            return None
        return ChatTemplate(sources, self._inner.special_tokens_map)

    @property
    def template_fingerprint(self) -> str:
        return hashlib.sha256(repr(self._inner.chat_template).encode()).hexdigest()

    def definition(self) -> str:
        require(self._inner.is_fast, "the tokenizer has no tokenizer.json, which a grammar needs")
        return self._inner.backend_tokenizer.to_str()

    @functools.cached_property
    def _for_plain_text(self) -> Callable[..., Mapping[str, list[list[int]]]]:
        """A copy, as a tokenizer keeps its last call's options, which threads would mix up."""
        return copy.deepcopy(self._inner)

    def encode(self, texts: Sequence[str], special_tokens: bool = False) -> list[np.ndarray]:
        texts = _as_list(texts)
        splits = not special_tokens and any(map(self._any_special.search, texts))
        encoded = (self._for_plain_text if splits else self._inner)(
            texts,
            add_special_tokens=False,
            split_special_tokens=splits,
            return_attention_mask=False,
            verbose=False,
        )
        return [np.array(ids, np.uint32) for ids in encoded["input_ids"]]

    def _encode_one(self, text: str, special_tokens: bool, limit: int | None = None) -> list[int]:
        # Tokenising takes hundreds of bytes for each character, so a long text is first counted in
        # slices. Each cut may add a few tokens, which the margin allows for.
        if limit and len(text) > PIECE_CHARS:
            count = 0
            for start in range(0, len(text), PIECE_CHARS):
                count += len(self._encode_one(text[start : start + PIECE_CHARS], special_tokens))
                if count > 1.1 * limit + 100:
                    raise TooLong(limit)
        return self.encode([_check_text(text)], special_tokens)[0].tolist()

    def encode_prompt(self, text: str, limit: int | None = None) -> list[int]:
        tokens = self._encode_one(text, special_tokens=True, limit=limit)
        return tokens if tokens[:1] == self.bos else self.bos + tokens

    def encode_chat(self, chat: Chat, limit: int | None = None) -> list[int]:
        return self.encode_rendered(self.render_chat(chat), limit)

    def as_plain_text(self, text: str) -> str:
        # A message that spelled out special tokens could pose as another speaker. So a mark
        # breaks them up while the template's own are found.
        marked = functools.cache(self._mark.join)
        return self._any_special.sub(lambda found: marked(found[0]), _check_text(text))

    def render_chat(self, chat: Chat) -> str:
        if not self.chat_template:
            raise InputError(_NO_TEMPLATE)
        form = self.chat_template.format(bool(chat.tools))
        return self.chat_template.render(*adapted(chat.with_texts(self.as_plain_text), form))

    def encode_rendered(self, text: str, limit: int | None = None) -> list[int]:
        mark = self._mark
        if mark not in text:
            return self._encode_one(text, special_tokens=True, limit=limit)
        tokens: list[int] = []
        for index, part in enumerate(self._any_special.split(text)):
            is_special = index % 2 == 1
            tokens += self._encode_one(part.replace(mark, ""), is_special, limit)
            if limit and len(tokens) > limit:
                raise TooLong(limit)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _token_bytes(self, token: int, begins_text: bool = False) -> bytes:
        if token in self.special_names:
            return self.special_names[token].encode()
        decode = functools.partial(self._inner.decode, clean_up_tokenization_spaces=False)
        before = [] if begins_text else [self.separator]
        text = decode([*before, token])[len(decode(before)) :]
        if "\ufffd" not in text:
            return text.encode()
        # It holds part of a character, so only its entry in the vocabulary has its bytes.
        entry = self._inner.convert_ids_to_tokens(token)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", entry):
            return bytes.fromhex(byte[1])
        letters = _byte_letters()
        return bytes(map(letters.index, entry)) if set(entry) <= set(letters) else text.encode()

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)

    export = save


def load_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a Hugging Face tokenizer's hub name or folder, or a GGUF file."""
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)
