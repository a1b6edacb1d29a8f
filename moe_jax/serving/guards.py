"""Who may ask, and how much."""

import hmac
import ipaddress
import json
import re
from collections.abc import Sequence

from fastapi import Request

from moe_jax.errors import require
from moe_jax.operations.tenants import Tenants
from moe_jax.serving.protocol import Refusal

MAX_BODY_BYTES = 4_000_000


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_origins(origins: Sequence[str], has_keys: bool) -> None:
    for origin in origins:
        if origin == "*":
            require(has_keys, "--cors_origin=* lets any web page in, so it needs --api_keys")
        else:
            require(
                re.fullmatch(r"[a-z][a-z0-9+.-]*://[^\sA-Z/*,]+", origin),
                f"--cors_origin must be as a browser sends it, such as https://example.com:8443, "
                f"in lower case and without a path; got {origin!r}",
            )


def bearer(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def find_tenant(request: Request, tenants: Tenants) -> int:
    if not tenants.has_keys:
        # A web page can point a name of its own at this machine, and then read the answers.
        if not is_loopback(request.url.hostname or ""):
            raise Refusal(403, "without API keys, this server answers only to localhost")
        return 0
    tenant = tenants.find(bearer(request))
    if tenant is None:
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
    return tenant


def is_admin(request: Request, token: str | None) -> bool:
    return token is not None and hmac.compare_digest(bearer(request).encode(), token.encode())


def check_admin(request: Request, token: str | None) -> None:
    if not token:
        raise Refusal(403, "administration is off, since the server has no admin.token")
    if not is_admin(request, token):
        raise Refusal(401, "the admin token is missing or wrong", code="invalid_api_key")


async def read_json(request: Request) -> object:
    # A page may post plain text to any address, but a browser always says which page it was.
    if (
        "origin" in request.headers
        and "json" not in request.headers.get("content-type", "").split(";")[0]
    ):
        raise Refusal(415, "the content type must be application/json")
    too_large = Refusal(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        return json.loads(body)
    except ValueError, RecursionError:
        raise Refusal(400, "the body is not valid JSON") from None
