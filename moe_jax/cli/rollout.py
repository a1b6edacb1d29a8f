"""`moe-jax rollout`."""

import json
import logging
from pathlib import Path

from moe_jax.cli.client import request_to
from moe_jax.cli.flags import read_flags
from moe_jax.errors import InputError, require
from moe_jax.operations.settings import read_settings
from moe_jax.schema import Fields

log = logging.getLogger(__name__)

_ACTIONS = {
    "start": ("POST", "rollout"),
    "status": ("GET", "status"),
    "abort": ("DELETE", "rollout"),
}
_FLAGS = {"config": str, "candidate": str, "url": str, "json": bool}


def usage() -> str:
    return """Usage: moe-jax rollout start --config=FILE --candidate=DIR
       moe-jax rollout status | abort --config=FILE

Gives a running server the experts in which a checkpoint differs, one at a time and in stages.

  --config        The server's config file, for its admin.token.
  --candidate     A run folder, a Hugging Face folder or a hub name. The server must see its files.
  --url           Of the server. Default: http://127.0.0.1:8000.
  --json          Print one JSON object instead of words."""


def _ask(url: str, action: str, token: str, body: Fields | None) -> Fields:
    method, path = _ACTIONS[action]
    with request_to(url, method, f"admin/{path}", token, body) as answer:
        return json.load(answer)


def _folder(candidate: str) -> str:
    folder = Path(candidate).expanduser()
    if not folder.is_absolute() and not folder.is_dir():
        from moe_jax.checkpoints.loading import open_checkpoint  # Slow. It fetches a hub model.

        folder = open_checkpoint(candidate).folder or folder
    log.info("The server is comparing every expert with the candidate's")
    return str(folder.resolve())


def main(argv: list[str]) -> int:
    action = next((argument for argument in argv[1:] if argument in _ACTIONS), "")
    require(action, "say start, status or abort; see moe-jax rollout --help")
    required = ["config", "candidate"] if action == "start" else ["config"]
    given = read_flags([argument for argument in argv if argument != action], _FLAGS, *required)
    settings = read_settings(given["config"])
    if not settings.admin.token:
        raise InputError(f"{given['config']} has no admin.token")
    body = {"candidate": _folder(given["candidate"])} if action == "start" else None
    status = _ask(given.get("url", "http://127.0.0.1:8000"), action, settings.admin.token, body)
    print(json.dumps(status) if given.get("json") else f"Rollout: {status['summary']}")
    return int(action == "start" and status["rollout"] != "running")
