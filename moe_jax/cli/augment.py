"""`moe-jax augment`."""

from moe_jax.cli.flags import MODEL_FLAGS, MODEL_HELP, read_flags
from moe_jax.errors import require

_FLAGS: dict[str, type] = dict.fromkeys(
    ("data", "out", "domain", "via", "language", "style", "text_field"), str
)
_FLAGS |= dict.fromkeys(("copies", "max_passages", "seed"), int)
_FLAGS |= dict.fromkeys(("temperature", "validation_fraction"), float)
_FLAGS |= {"exclude": list, "splits": bool}


def usage() -> str:
    return f"""Usage: moe-jax augment --model=M --data=PATH --out=DIR

Has a chat model rewrite one domain's training text, into DIR/model-written.jsonl. The same command
again goes on where it stopped.

{MODEL_HELP}
  --data          The corpus, as for training.
  --out           A folder of its own. Directly in the corpus, it becomes one more domain.
  --domain        Default: the smallest.
  --via           The language to translate through. Default: German.
  --language      The text's own language, to translate back into. Default: English.
  --style         Restyle instead of translating, as in --style="in plain words".
  --copies        Rewritings of each passage. Default: 1.
  --max_passages  Rewrite only the first so many.
  --temperature   Default: 0.7.
  --seed          Default: 0.
  --text_field    As in training. Default: text.
  --exclude       A pattern of files or folders to leave out. May be repeated.
  --splits=false  As in training: files named like a split, such as test.jsonl, are ordinary text.
  --validation_fraction   As in training, so that held-out text is left alone. Default: 0.02."""


def main(argv: list[str]) -> int:
    given = read_flags(argv, MODEL_FLAGS | _FLAGS, "model", "data", "out")
    require(
        not ("style" in given and given.keys() & {"via", "language"}),
        "give either --style, or --via and --language",
    )

    # Slow, so only once the flags are good.
    from moe_jax.workflows.augment import OUTPUT_FILE, augment

    counts = augment(given.pop("model"), **given)
    print(
        f"Wrote {counts.written} model-written passages for {counts.domain} to "
        f"{given['out']}/{OUTPUT_FILE}. {counts.earlier} were there already, and {counts.dropped} "
        "were dropped as empty, unchanged or cut short"
    )
    return 0
