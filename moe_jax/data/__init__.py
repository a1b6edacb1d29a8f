"""From a corpus on disk to batches of tokens."""

from moe_jax.data.batches import training_rows
from moe_jax.data.corpus import Corpus, open_corpus
from moe_jax.data.rows import Batch, Rows, Windows, read_batch
from moe_jax.data.tokenizers import Tokenizer, load_tokenizer

__all__ = [
    "Batch",
    "Corpus",
    "Rows",
    "Tokenizer",
    "Windows",
    "load_tokenizer",
    "open_corpus",
    "read_batch",
    "training_rows",
]
