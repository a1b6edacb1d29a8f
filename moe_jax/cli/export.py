"""`moe-jax export`."""

from moe_jax.cli.flags import CHECKPOINT_FLAGS, CHECKPOINT_HELP, read_flags
from moe_jax.files import check_new_folder


def usage() -> str:
    return f"""Usage: moe-jax export --model=M --out=DIR

Writes a folder that transformers loads with the same logits.

{CHECKPOINT_HELP}
  --out           A new or empty folder."""


def main(argv: list[str]) -> int:
    given = read_flags(argv, CHECKPOINT_FLAGS | {"out": str}, "model", "out")
    check_new_folder(given["out"])

    from moe_jax.checkpoints.export import export  # Slow, so only once the flags are good.

    out = given.pop("out")
    print(f"Wrote {out}, with model_type {export(given.pop('model'), out, **given)}")
    return 0
