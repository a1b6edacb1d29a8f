"""`moe-jax profile`."""

from moe_jax.cli.flags import (
    CACHE_FLAGS,
    CACHE_HELP,
    DATA_FLAGS,
    DATA_HELP,
    MODEL_FLAGS,
    MODEL_HELP,
    read_flags,
)
from moe_jax.files import check_new_folder


def usage() -> str:
    return f"""Usage: moe-jax profile --model=M --data=PATH --out=DIR

Shows what a model's routers do with a text. Writes report.html, trace.parquet and usage.json.

{MODEL_HELP}
{CACHE_HELP}
{DATA_HELP} Default: 50000.
  --out           A new or empty folder."""


def main(argv: list[str]) -> int:
    given = read_flags(
        argv, MODEL_FLAGS | CACHE_FLAGS | DATA_FLAGS | {"out": str}, "model", "data", "out"
    )
    check_new_folder(given["out"])

    from moe_jax.analysis.profiles import findings  # Slow, so only once the flags are good.
    from moe_jax.workflows.profile import profile

    result = profile(given.pop("model"), **given)
    print(*findings(result), f"\nSee {given['out']}/report.html", sep="\n")
    return 0
