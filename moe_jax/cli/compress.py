"""`moe-jax compress`."""

import json

from moe_jax.cli.flags import DATA_FLAGS, DATA_HELP, MODEL_FLAGS, MODEL_HELP, read_flags
from moe_jax.files import check_new_folder

_FLAGS = {"out": str, "keep_experts": int, "method": str, "json": bool}


def usage() -> str:
    return f"""Usage: moe-jax compress --model=M --data=PATH --keep_experts=N --out=DIR

Writes a model with fewer experts, fitted to a text. Prints held-out perplexity before and after.

{MODEL_HELP}
{DATA_HELP} Default: 12000.
  --keep_experts  How many each layer keeps.
  --method        auto merges experts that are alike, prunes others and refits the rest. The
                  default. To compare: prune, merge (with hidden units aligned), or average.
  --out           A new or empty folder.
  --json          Print one JSON object instead of words."""


def main(argv: list[str]) -> int:
    given = read_flags(
        argv, MODEL_FLAGS | DATA_FLAGS | _FLAGS, "model", "data", "keep_experts", "out"
    )
    check_new_folder(given["out"])
    as_json = given.pop("json", False)

    from moe_jax.workflows.compress import compress  # Slow, so only once the flags are good.

    result = compress(given.pop("model"), **given)
    before = result.before.overall
    after = result.after.overall
    window = result.before.window
    if as_json:
        print(json.dumps({"before": before._asdict(), "after": after._asdict(), "window": window}))
    else:
        change = after.perplexity / before.perplexity - 1
        print(
            f"Wrote {given['out']}. On {before.tokens:,} held-out tokens in windows of up to "
            f"{window:,}, perplexity went from {before.perplexity:,.2f} to {after.perplexity:,.2f} "
            f"({change:+.1%})"
        )
    return 0
