"""Sends a command's request to a running server."""

import contextlib
import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Iterator

from moe_jax.errors import InputError, RunError, first_line, require
from moe_jax.files import Json


@contextlib.contextmanager
def request_to(
    url: str, method: str, path: str, key: str | None, body: Json | None
) -> Iterator[http.client.HTTPResponse]:
    """`url` is the server's, with or without its `/v1`."""
    require(url.startswith(("http://", "https://")), "--url must begin with http:// or https://")
    address = f"{url.rstrip('/').removesuffix('/v1')}/{path}"
    try:
        data = json.dumps(body).encode() if body else None
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(address, data, headers, method=method)
        if key:  # It goes to no proxy, and follows no redirect.
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            yield answer
    except urllib.error.HTTPError as error:
        with error:
            is_json = error.headers.get_content_type() == "application/json"
            cause = json.load(error).get("error") if is_json else None
        message = cause.get("message") if isinstance(cause, dict) else None
        raise (InputError if error.code < 500 else RunError)(message or f"{url}: {error}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", None) or first_line(error)
        raise RunError(f"cannot reach a server at {url} (--url): {reason}") from None
