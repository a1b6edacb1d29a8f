"""`moe-jax evaluate`."""

import json

from moe_jax.cli.flags import (
    CACHE_FLAGS,
    CACHE_HELP,
    DATA_FLAGS,
    DATA_HELP,
    MESH_FLAGS,
    MESH_HELP,
    MODEL_FLAGS,
    MODEL_HELP,
    read_flags,
)


def usage() -> str:
    return f"""Usage: moe-jax evaluate --model=M --data=PATH [--json]

Prints a model's loss (nats a token) and perplexity on text, overall and by domain.

{MODEL_HELP}
{CACHE_HELP}
{MESH_HELP}
{DATA_HELP}
  --k             Experts for each token. Default: the model's own number.
  --json          Print one JSON object instead of a table."""


def main(argv: list[str]) -> int:
    given = read_flags(
        argv,
        MODEL_FLAGS | CACHE_FLAGS | MESH_FLAGS | DATA_FLAGS | {"k": int, "json": bool},
        "model",
        "data",
    )
    as_json = given.pop("json", False)

    from moe_jax.inference.evaluation import evaluate  # Slow, so only once the flags are good.

    result = evaluate(given.pop("model"), **given)
    overall = result.overall
    domains = result.domains
    if as_json:
        by_domain = {name: score._asdict() for name, score in domains.items()}
        print(json.dumps(overall._asdict() | {"window": result.window, "domains": by_domain}))
        return 0
    rows = [*(domains.items() if len(domains) > 1 else ()), ("overall", overall)]
    width = max(len(name) for name, _ in rows)
    print(f"In windows of up to {result.window:,} tokens:")
    print(f"{'':<{width}}  {'loss':>8}  {'perplexity':>12}  {'tokens':>12}")
    for name, score in rows:
        print(f"{name:<{width}}  {score.loss:8.4f}  {score.perplexity:12,.2f}  {score.tokens:12,}")
    return 0
