"""Writes a corpus of conversations into the token cache, with each token's loss mask."""

import array
import hashlib
import itertools
import logging
import math
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from moe_jax.data.conversations import Conversation
from moe_jax.data.examples import examples_of
from moe_jax.data.holdout import Domain
from moe_jax.data.records import Entry
from moe_jax.data.sources import Source
from moe_jax.data.tokenizers import Tokenizer
from moe_jax.errors import InputError, require
from moe_jax.files import replacing

log = logging.getLogger(__name__)

# A token as the cache holds it.
CHAT_TOKEN = np.dtype([("token", np.int32), ("has_loss", bool), ("is_first", bool)])

_REPORT_SECONDS = 10


class _Examples:
    """Tokenises conversations into a file, in the order in which they come."""

    def __init__(self, file: IO[bytes], tokenizer: Tokenizer) -> None:
        self._file = file
        self._tokenizer = tokenizer
        self._reported = time.monotonic()
        self.ends = array.array("q", [0])  # Of each conversation's examples, in tokens.
        self.hashes = array.array("Q")  # Of each conversation.
        self.without_answer = 0
        self.split = 0  # How many gave several examples.
        # Not of all tokens, since some templates put today's date into the prompt.
        self.digest = hashlib.sha256(tokenizer.template_fingerprint.encode())

    def _add_one(self, conversation: Conversation) -> None:
        examples = examples_of(conversation, self._tokenizer)
        if not examples:
            self.without_answer += 1
            return
        if len(examples) > 1:
            self.split += 1
        own = hashlib.blake2b(conversation.text.encode(), digest_size=8).digest()
        self.hashes.append(int.from_bytes(own))
        self.digest.update(own)
        for tokens, has_loss in examples:
            is_first = np.arange(len(tokens)) == 0
            self._file.write(np.rec.fromarrays([tokens, has_loss, is_first], CHAT_TOKEN).tobytes())
            self.digest.update(tokens[has_loss].tobytes())
        self.ends.append(self._file.tell() // CHAT_TOKEN.itemsize)

    def add(self, domain: str, entries: Iterable[Entry]) -> np.ndarray:
        """Returns the numbers that they got."""
        first = len(self.hashes)
        for entry in entries:
            if isinstance(entry, Conversation):
                self._add_one(entry)
            elif text := next(iter(entry), ""):
                raise InputError(
                    f"the domain {domain} has plain text among conversations, which begins "
                    f"{text[:40]!r}; leave its file out with data.exclude"
                )
            if time.monotonic() - self._reported > _REPORT_SECONDS:
                log.info("%s conversations so far", f"{len(self.hashes):,}")
                self._reported = time.monotonic()
        return np.arange(first, len(self.hashes))


def _lowest_hashes(hashes: np.ndarray, fraction: float) -> np.ndarray:
    """Which conversations to hold out: about that share, with all of their copies."""
    distinct = np.unique(hashes)
    count = min(math.ceil(fraction * len(distinct)), len(distinct) - 1)
    return np.isin(hashes, distinct[:count])


def write_conversations(source: Source, tokenizer: Tokenizer, fraction: float, path: Path) -> dict:
    """Each domain has its held-out conversations last. Returns the cache's index."""
    splits = source.validation if fraction else {}
    with tempfile.TemporaryFile(dir=path.parent) as unsorted, replacing(path) as file:
        examples = _Examples(unsorted, tokenizer)
        sides = {}
        for name in source.domains | splits:
            own = examples.add(name, source.domains.get(name, ()))
            if name in splits:
                sides[name] = own, examples.add(name, splits[name])
            else:
                is_held_out = _lowest_hashes(np.array(examples.hashes)[own], fraction)
                sides[name] = own[~is_held_out], own[is_held_out]
        hashes = np.array(examples.hashes)
        trained = hashes[np.concatenate([training for training, _ in sides.values()])]
        require(len(trained), f"data.path {source.name} holds no answers to train on")
        is_trained = np.isin(hashes, trained)

        def copy(numbers: np.ndarray) -> int:
            for number in numbers:
                start, end = (examples.ends[n] * CHAT_TOKEN.itemsize for n in (number, number + 1))
                unsorted.seek(start)
                file.write(unsorted.read(end - start))
            examples.digest.update(numbers.tobytes())
            return file.tell() // CHAT_TOKEN.itemsize

        domains = []
        for name, (training, held_out) in sides.items():
            start = file.tell() // CHAT_TOKEN.itemsize
            boundary = copy(training)
            end = copy(held_out[~is_trained[held_out]])
            if end > start:
                domains.append(Domain(name, start, boundary, end))
        size = file.tell()
    if examples.without_answer:
        log.warning("Left out %d conversations that have no answer", examples.without_answer)
    if examples.split:
        log.info(
            "The chat template rewrites earlier turns, so %d conversations gave several examples",
            examples.split,
        )
    return {
        "domains": domains,
        "digest": examples.digest.hexdigest(),
        "bytes": size,
        "template": tokenizer.template_fingerprint,
    }


def with_first_seen(source: Source) -> tuple[Source, bool]:
    """The same source, and whether it begins with a conversation."""
    for name, entries in source.domains.items():
        rest = iter(entries)
        for first in rest:
            domains = source.domains | {name: itertools.chain([first], rest)}
            return source._replace(domains=domains), isinstance(first, Conversation)
    return source, False
