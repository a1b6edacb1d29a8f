"""Small corpora on disk, and their text read back."""

from moe_jax.config import DataConfig
from moe_jax.data import load_tokenizer, open_corpus


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def corpus_of(path, tokenizer="bytes", **settings):
    config = DataConfig(path=str(path), **{"validation_fraction": 0} | settings)
    return open_corpus(config, load_tokenizer(str(tokenizer)))


def documents(tokens):
    return [part.decode() for part in bytes(tokens).split(b"\xff")[:-1]]


def sides(corpus):
    """The training documents and the held-out ones of a corpus with one domain."""
    (domain,) = corpus.domains
    return documents(corpus.tokens[: domain.boundary]), documents(corpus.tokens[domain.boundary :])
