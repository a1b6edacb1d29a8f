"""`moe-jax rollout`."""

import json
import logging
import urllib.error
import urllib.request
from pathlib import Path

from moe_jax.cli.flags import read_flags
from moe_jax.errors import InputError, RunError, first_line, require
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
    require(url.startswith(("http://", "https://")), "--url must begin with http:// or https://")
    method, path = _ACTIONS[action]
    address = f"{url.rstrip('/').removesuffix('/v1')}/admin/{path}"
    try:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(address, data, method=method)
        # The token goes to no proxy, and follows no redirect.
        request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)
    except urllib.error.HTTPError as error:
        with error:
            is_ours = error.headers.get_content_type() == "application/json"
            message = json.load(error).get("error", {}).get("message") if is_ours else None
        raise (InputError if error.code < 500 else RunError)(message or f"{url}: {error}") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "reason", None) or first_line(error)
        raise RunError(f"cannot reach a server at {url} (--url): {cause}") from None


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
