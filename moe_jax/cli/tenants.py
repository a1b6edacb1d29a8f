"""`moe-jax tenants`."""

from moe_jax.cli.flags import DATA_FLAGS, DATA_HELP, MODEL_FLAGS, MODEL_HELP, read_flags

_FLAGS = {"out": str, "steps": int, "learning_rate": float}


def usage() -> str:
    return f"""Usage: moe-jax tenants --model=M --data=DIR --out=FILE

Trains a routing embedding for each subfolder of DIR, for a server's `tenant_embeddings`.

{MODEL_HELP}
{DATA_HELP}
  --steps         For each tenant, of two windows each. Default: 20.
  --learning_rate Default: 0.01.
  --out           A new JSON file."""


def main(argv: list[str]) -> int:
    given = read_flags(argv, MODEL_FLAGS | DATA_FLAGS | _FLAGS, "model", "data", "out")

    from moe_jax.workflows.tenants import train_tenants  # Slow, so only once the flags are good.

    for name, (embedding, before, after) in train_tenants(given.pop("model"), **given).items():
        verdict = "" if embedding.any() else ", which is no gain, so its embedding stays zero"
        print(f"{name}: held-out loss went from {before:.4f} to {after:.4f}{verdict}")
    return 0
