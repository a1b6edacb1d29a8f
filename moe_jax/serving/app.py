"""The HTTP API."""

from collections.abc import Sequence

import fastapi
import prometheus_client
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from moe_jax.errors import InputError, RunError
from moe_jax.serving.admin import admin_routes
from moe_jax.serving.answers import TOO_FEW_EXPERTS, Answer, Reply
from moe_jax.serving.chat import ChatRequest
from moe_jax.serving.completions import CompletionRequest
from moe_jax.serving.guards import bearer, find_tenant, is_admin, read_json
from moe_jax.serving.protocol import Refusal, Request
from moe_jax.serving.responses import ResponsesRequest
from moe_jax.serving.service import Service, json_response


def make_app(service: Service, cors_origins: Sequence[str] = ()) -> fastapi.FastAPI:
    app = fastapi.FastAPI(openapi_url=None)
    if cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("retry-after",),
        )
    model = {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "moe-jax",
    }

    async def check(http: fastapi.Request) -> None:
        http.state.tenant = find_tenant(http, service.tenants)

    guarded = fastapi.APIRouter(dependencies=[fastapi.Depends(check)])

    async def refuse(_http: fastapi.Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, error.detail)
        status = 500 if isinstance(error, RunError) else 400
        refusal = error if isinstance(error, Refusal) else Refusal(status, str(error))
        return json_response(refusal.body, refusal.status, refusal.retry_seconds)

    for kind in (Refusal, InputError, RunError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)

    @app.get("/health")
    async def health() -> Response:
        if not service.worker:
            return json_response({"status": "not ready"}, 503)
        if not service.worker.can_serve(0):
            return json_response({"status": TOO_FEW_EXPERTS}, 503)
        return json_response({"status": "ready"})

    @app.get("/metrics")
    def metrics(http: fastapi.Request) -> Response:
        if not is_admin(http, service.settings.admin.token) and find_tenant(http, service.tenants):
            raise Refusal(403, "the metrics tell of all tenants, so they need an operator's key")
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != service.name:
            raise Refusal(404, f"this server has only {service.name}", "model", "model_not_found")
        return json_response(model)

    def answer(request: Request, http: fastapi.Request) -> Response:
        key = bearer(http) if service.tenants.has_keys else ""
        return Reply(Answer(service, request, http.state.tenant, key), request.stream)

    @guarded.post("/v1/completions")
    async def completions(http: fastapi.Request) -> Response:
        return answer(CompletionRequest.parse(await read_json(http)), http)

    @guarded.post("/v1/chat/completions")
    async def chat(http: fastapi.Request) -> Response:
        return answer(ChatRequest.parse(await read_json(http)), http)

    @guarded.post("/v1/responses")
    async def responses(http: fastapi.Request) -> Response:
        return answer(ResponsesRequest.parse(await read_json(http)).as_chat(), http)

    app.include_router(guarded)
    app.include_router(admin_routes(service))
    return app
