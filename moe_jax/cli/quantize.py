"""`moe-jax quantize`."""

import json

from moe_jax.cli.flags import (
    ANY_DTYPE_HELP,
    DATA_FLAGS,
    DATA_HELP,
    MODEL_FLAGS,
    MODEL_HELP,
    read_flags,
)
from moe_jax.files import check_new_folder
from moe_jax.units import size_text

_DTYPE_HELP = (
    "  --dtype         int4 has routed experts in 4 bits and the rest in 8. int8 has all in 8."
)


def usage() -> str:
    return f"""Usage: moe-jax quantize --model=M --dtype=int4|int8 --out=DIR

Writes a quantised model, which starts fast and no longer needs the original. Prints its size, and
its perplexity and KL from the original on --data, which is by default Python's library and manual.

{MODEL_HELP.replace(ANY_DTYPE_HELP, _DTYPE_HELP)}
{DATA_HELP} Default: 4096.
                  With 0, nothing is measured.
  --out           A new or empty folder.
  --json          Print one JSON object instead of words."""


def main(argv: list[str]) -> int:
    kinds = MODEL_FLAGS | DATA_FLAGS | {"out": str, "json": bool}
    given = read_flags(argv, kinds, "model", "dtype", "out")
    check_new_folder(given["out"])
    as_json = given.pop("json", False)

    from moe_jax.workflows.quantize import quantize  # Slow, so only once the flags are good.

    result = quantize(given.pop("model"), **given)
    comparison = result.comparison
    if as_json:
        print(json.dumps(vars(result) | {"comparison": comparison and comparison._asdict()}))
        return 0
    before, after = map(size_text, (result.bytes_before, result.bytes_after))
    print(f"Wrote {given['out']}. The weights went from {before} to {after}.")
    if comparison:
        old, new = comparison.perplexities
        print(
            f"On {comparison.tokens:,} tokens, perplexity went from {old:,.2f} to {new:,.2f} "
            f"({new / old - 1:+.1%}), and the KL from the original is {comparison.kl:.3g}."
        )
    return 0
