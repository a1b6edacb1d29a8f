"""A run's first rows as text, to check what it would learn from."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from moe_jax.checkpoints.bucket_run import open_run
from moe_jax.config import Config
from moe_jax.data import Batch, Tokenizer, open_corpus, training_rows
from moe_jax.errors import require
from moe_jax.schema import Value
from moe_jax.training.start import settle

_MOST_ROWS = 1000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.


def _text(tokens: np.ndarray, has_loss: np.ndarray, tokenizer: Tokenizer) -> str:
    parts = []
    for counts, pairs in itertools.groupby(zip(tokens, has_loss, strict=True), lambda own: own[1]):
        data = b"".join(tokenizer.token_bytes(int(token)) for token, _ in pairs)
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], data.decode(errors="replace"))
        parts.append(f"⟦{text}⟧" if counts else text)
    return "".join(parts)


def _shown(number: int, row: Batch, tokenizer: Tokenizer) -> str:
    count = int(row.lengths)
    tokens = np.asarray(row.tokens[: count + 1])
    predicted = np.ones(count, bool) if row.has_loss is None else row.has_loss[:count]
    has_loss = np.append(False, predicted)
    positions = np.arange(count) if row.positions is None else row.positions[:count]
    starts = np.flatnonzero(positions == 0)[1:]
    documents = zip(np.split(tokens, starts), np.split(has_loss, starts), strict=True)
    title = f"== Row {number}: {count + 1} tokens, with loss on the {has_loss.sum()} in ⟦ ⟧"
    return f"{title}\n" + "\n--\n".join(_text(*document, tokenizer) for document in documents)


def shown_rows(
    settings: Config | Mapping[str, Value], count: int, workdir: str | Path | None = None
) -> str:
    """It writes nothing in `workdir`. A line of two dashes parts documents that are kept apart."""
    require(1 <= count <= _MOST_ROWS, f"--show_rows must be from 1 to {_MOST_ROWS:,}")
    start = settle(settings, open_run(workdir) if workdir else None)
    config = start.config
    corpus = open_corpus(config.data, start.tokenizer, start.data_version)
    rows = training_rows(corpus, config.data, config.seed, start.data_version)
    return "\n\n".join(_shown(n + 1, rows[n], start.tokenizer) for n in range(count))
