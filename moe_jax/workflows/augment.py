"""Enlarges a rare domain with a chat model's rewritings of its text."""

import codecs
import glob
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_jax.config import DataConfig, Sampling
from moe_jax.data import Corpus, load_tokenizer, open_corpus
from moe_jax.data.holdout import Domain
from moe_jax.errors import Busy, require
from moe_jax.files import local_path, visible_files
from moe_jax.inference.generator import Generator, Prompt, prompt_tokens
from moe_jax.locks import locked
from moe_jax.schema import Value

log = logging.getLogger(__name__)

OUTPUT_FILE = "model-written.jsonl"
_PASSAGE_CHARS = 800
_BATCH = 8
_READ_BYTES = 1 << 20
_DOCUMENT_END = 255

_TRANSLATE = "Translate the text below into {}. Answer with the translation alone.\n\n{}"
_RESTYLE = "Rewrite the text below {}, keeping its meaning. Answer with the new text alone.\n\n{}"


class Counts(NamedTuple):
    domain: str
    written: int
    earlier: int  # Found in the output from an earlier run.
    dropped: int  # Empty, unchanged or cut short.


def split_passages(text: str) -> list[str]:
    """Pieces of bounded length, cut after a paragraph, line, sentence or word if there is one."""
    passages = []
    start = 0
    while len(text) - start > _PASSAGE_CHARS:
        piece = text[start : start + _PASSAGE_CHARS]
        ends = (
            [m.end() for m in re.finditer(mark, piece)]
            for mark in (r"\n\s*\n", r"\n", r"[.!?]\s|[。！？]", r"\s")
        )
        end = next(
            (found[-1] for found in ends if found and found[-1] > _PASSAGE_CHARS // 4), len(piece)
        )
        passages.append(piece[:end])
        start += end
    return [*passages, text[start:]]


def _training_passages(corpus: Corpus, domain: Domain) -> Iterator[str]:
    """Held-out text is left alone: its rewriting would leak it into training."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    rest = ""
    for start in range(domain.start, domain.boundary, _READ_BYTES):
        data = np.asarray(
            corpus.tokens[start : min(start + _READ_BYTES, domain.boundary)]
        ).tobytes()
        *documents, rest = (
            rest + decoder.decode(data.replace(bytes([_DOCUMENT_END]), b"\0"))
        ).split("\0")
        *whole, rest = split_passages(rest)
        yield from itertools.chain(*map(split_passages, documents), whole)
    yield rest


def _choose_domain(corpus: Corpus, name: str | None) -> Domain:
    trained = [domain for domain in corpus.domains if domain.boundary > domain.start]
    names = [domain.name for domain in trained]
    require(
        name is None or name in names, f"there is no domain {name!r}; the domains are {names[:20]}"
    )
    return min((d for d in trained if name in (None, d.name)), key=lambda d: d.end - d.start)


def _earlier_ids(path: Path) -> set[str]:
    """Also cuts off the half of a line that a kill may have left, or ends a whole one."""
    ids = set()
    with path.open("r+b") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if isinstance(record, dict):
                ids.add(str(record.get("id")))
            if line.endswith(b"\n"):
                continue
            if record is None:
                file.truncate(file.tell() - len(line))
            else:
                file.write(b"\n")
    return ids


def _rewrite(
    generator: Generator,
    passages: list[str],
    prompts: list[tuple[str, str]],
    seed: int,
    temperature: float,
) -> list[str]:
    """Each passage after every prompt in turn, or "" where an answer was cut short."""
    for template, argument in prompts:
        chats: list[Prompt] = [
            [{"role": "user", "content": template.format(argument, text)}]
            for text in passages
            if text
        ]
        longest = max((len(tokens) for tokens in generator.tokenizer.encode(passages)), default=0)
        answers = iter(
            generator.generate(
                chats, max_tokens=3 * longest + 32, temperature=temperature, seed=seed
            )
        )
        results = (next(answers) if text else None for text in passages)
        passages = [r.text.strip() if r and r.finish_reason == "stop" else "" for r in results]
    return passages


def augment(
    source: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    domain: str | None = None,
    style: str | None = None,
    via: str = "German",
    language: str = "English",
    copies: int = 1,
    temperature: float = 0.7,
    seed: int = 0,
    max_passages: int | None = None,
    text_field: str = "text",
    exclude: tuple[str, ...] = (),
    splits: bool = True,
    validation_fraction: float = DataConfig.validation_fraction,
    **model: Value,
) -> Counts:
    """Adds rewritings to model-written.jsonl in `out`. `moe-jax augment --help` has the options."""
    Sampling(temperature=temperature, seed=seed)
    require(
        copies > 0 and (max_passages is None or max_passages > 0),
        "copies and max_passages must be above 0",
    )
    folder = local_path(out).resolve()
    corpus_folder = Path(data).expanduser().resolve()
    file = folder / OUTPUT_FILE
    others = folder.is_file() or set(visible_files(folder)) - {OUTPUT_FILE}
    require(not others, f"{out} holds other files; model-written text needs a folder of its own")
    inside = folder.is_relative_to(corpus_folder)
    require(
        not inside or folder.parent == corpus_folder,
        f"{out} would mix model-written text into a domain; put it in {data} itself",
    )
    outputs = (path.parent.name for path in corpus_folder.glob(f"*/{OUTPUT_FILE}"))
    exclude = (*exclude, *map(glob.escape, outputs))  # Or it could be rewritten in its turn.
    text = DataConfig(
        path=str(data),
        text_field=text_field,
        exclude=exclude,
        splits=splits,
        validation_fraction=validation_fraction,
    )
    corpus = open_corpus(text, load_tokenizer("bytes"))
    require(not corpus.has_conversations, "augment rewrites plain text, and not conversations")
    chosen = _choose_domain(corpus, domain)

    generator = Generator(source, max_batch=_BATCH, **model)
    prompt_tokens(generator.tokenizer, [{"role": "user", "content": ""}])  # It needs a template.
    prompts = [(_RESTYLE, style)] if style else [(_TRANSLATE, via), (_TRANSLATE, language)]
    method = f"restyled {style}" if style else f"back-translated through {via}"
    labels = {"model_written": True, "model": str(source), "method": method, "domain": chosen.name}

    recipe = prompts, temperature, Path(source).expanduser().resolve().name, chosen.name

    def refuse() -> None:
        raise Busy(f"another process is writing {file}")

    folder.mkdir(parents=True, exist_ok=True)
    written = earlier = dropped = 0
    with locked(folder / ".lock", refuse), file.open("a", encoding="utf-8") as output:
        done = _earlier_ids(file)
        for copy_seed in range(seed, seed + copies):
            passages = itertools.islice(
                filter(None, map(str.strip, _training_passages(corpus, chosen))), max_passages
            )
            while batch := list(itertools.islice(passages, _BATCH)):
                ids = {
                    hashlib.sha256(repr((p, recipe, copy_seed)).encode()).hexdigest()[:16]: p
                    for p in batch
                }
                todo = {key: passage for key, passage in ids.items() if key not in done}
                earlier += len(ids) - len(todo)
                for key, new in zip(
                    todo,
                    _rewrite(generator, list(todo.values()), prompts, copy_seed, temperature),
                    strict=True,
                ):
                    if not new or new == todo[key]:
                        dropped += 1
                        continue
                    output.write(
                        json.dumps({"id": key, text_field: new, **labels}, ensure_ascii=False)
                        + "\n"
                    )
                    written += 1
                done |= todo.keys()
                output.flush()
                if todo:
                    log.info("%s: %d passages written, %d dropped", chosen.name, written, dropped)
    return Counts(chosen.name, written, earlier, dropped)
