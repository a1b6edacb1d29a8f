"""`moe-jax serve`."""

from pathlib import Path

from moe_jax.cli.flags import (
    CACHE_FLAGS,
    CACHE_HELP,
    MESH_FLAGS,
    MESH_HELP,
    MODEL_FLAGS,
    MODEL_HELP,
    read_flags,
)
from moe_jax.cli.report import exit_at_once
from moe_jax.errors import InputError, import_extra, require

_FLAGS = {
    "config": str,
    "host": str,
    "port": int,
    "api_keys": str,
    "max_batch": int,
    "max_queue": int,
    "kv_memory": str,
    "context": int,
    "prefix_cache": bool,
    "cors_origin": list,
}


def usage() -> str:
    return f"""Usage: moe-jax serve --model=M [--port=N] [--expert_memory=600MB] [--config=FILE]

Serves a model through OpenAI's API for completions, chats and responses.

{MODEL_HELP}
{CACHE_HELP}
{MESH_HELP}
  --config        A TOML file for health, QoS, tenants, rollouts and prefetching.
  --host          Default: 127.0.0.1. Any address but loopback needs --api_keys or tenants.
  --port          Default: 8000. 0 takes a free one.
  --api_keys      A file with one key on each line.
  --cors_origin   A site whose pages may call the server, as in https://example.com. May be
                  repeated.
  --prefix_cache=false  Prefill every prompt in full, and keep nothing of a finished request.
  --max_batch     Sequences that run at once. Default: 16.
  --max_queue     Sequences that each tenant may have running or waiting. Default: 256.
  --kv_memory     The most that the KV cache may grow to. Default: 2GB.
  --context       The most tokens in a sequence. Default: the model's context or trained length."""


def read_keys(path: str) -> list[str]:
    try:
        lines = Path(path).expanduser().read_text("utf-8-sig").splitlines()
    except OSError, UnicodeError:
        # It may be a key given in the file's place, so it is not shown.
        raise InputError("--api_keys must name a UTF-8 file with one key on each line") from None
    keys = [key for key in map(str.strip, lines) if key and not key.startswith("#")]
    require(keys, f"{path} holds no key")
    require(
        all(key.isascii() and key.isprintable() and " " not in key for key in keys),
        f"each line of {path} must be one key, in ASCII and without spaces",
    )
    return keys


def main(argv: list[str]) -> int:
    given = read_flags(argv, MODEL_FLAGS | CACHE_FLAGS | MESH_FLAGS | _FLAGS, "model")
    keys = read_keys(given.pop("api_keys")) if "api_keys" in given else []
    server = import_extra("moe_jax.serving.server", "serve")
    if not server.serve(given.pop("model"), keys=keys, **given):
        exit_at_once(0)  # It was still loading, and has nothing to save.
    return 0
