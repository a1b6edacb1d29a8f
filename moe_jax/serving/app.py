"""The HTTP API."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fastapi
import prometheus_client
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from moe_jax.data import Tokenizer
from moe_jax.errors import InputError
from moe_jax.inference.engine import Sequence
from moe_jax.inference.generator import prompt_tokens
from moe_jax.serving.guards import check_caller, read_json
from moe_jax.serving.metrics import Metrics
from moe_jax.serving.protocol import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    Piece,
    Refusal,
    Request,
)
from moe_jax.serving.worker import Choice, Worker

_MAX_SCORES = 1_000_000  # Log-probabilities in one answer.
_SEND_SECONDS = 60  # A client that reads nothing for so long has gone.
_CHARS_PER_TOKEN = 32  # A longer text cannot fit, and is refused before it is tokenised.


@dataclasses.dataclass
class Service:
    """What the routes share. It is ready once it has a worker."""

    name: str
    tokenizer: Tokenizer
    metrics: Metrics
    keys: list[str]
    max_queue: int
    worker: Worker | None = None
    open_sequences: int = 0
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))
    # One thread, since a tokenizer changes its own settings from call to call.
    encoder: ThreadPoolExecutor = dataclasses.field(default_factory=lambda: ThreadPoolExecutor(1))

    def ready_worker(self) -> Worker:
        if self.worker is None:
            raise Refusal(503, "the model is not ready")
        return self.worker


def _json(body: Any, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status in (429, 503) else None
    return Response(json.dumps(body), status, headers, "application/json")


def _sequences(service: Service, request: Request, deliver: Any) -> list[Sequence]:
    engine, sampling = service.ready_worker().engine, request.sampling()
    sequences: list[Sequence] = []
    scored, field = (
        request.alternatives is not None,
        "messages" if isinstance(request, ChatRequest) else "prompt",
    )
    for prompt in request.prompts:
        if len(str(prompt)) > _CHARS_PER_TOKEN * engine.max_length + 1000:
            raise Refusal(
                400,
                f"the prompt is longer than the context of {engine.max_length:,} tokens",
                field,
                "context_length_exceeded",
            )
        tokens = prompt_tokens(service.tokenizer, prompt)
        for repeat in range(request.n):
            choice = Choice(len(sequences), request.echo, scored, deliver)
            options = {"owner": choice, "alternatives": request.alternatives or 0, "repeat": repeat}
            sequences.append(Sequence(list(tokens), sampling, scored and request.echo, **options))  # type: ignore[arg-type]
        try:
            engine.check(sequences[-1])
        except InputError as error:
            raise Refusal(
                400,
                str(error),
                field,
                "context_length_exceeded" if len(tokens) >= engine.max_length else None,
            ) from None
    places = (
        request.echo * s.prompt_length + min(sampling.max_tokens, engine.max_length)
        for s in sequences
    )
    if scored and sum(places) * (1 + sequences[0].alternatives) > _MAX_SCORES:
        raise Refusal(
            400, f"an answer may have up to {_MAX_SCORES:,} log-probabilities", "logprobs"
        )
    return sequences


class _Answer:
    """One request's sequences, from their submission until they end or the client goes."""

    def __init__(self, service: Service, request: Request) -> None:
        self._service, self._request = service, request
        self._pieces: asyncio.Queue[Piece] = asyncio.Queue()
        self._sequences: list[Sequence] = []
        self._generated: dict[int, int] = {}
        prefix, whole, chunk = request.kinds
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": chunk if request.stream else whole,
            "created": int(time.time()),
            "model": service.name,
        }

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        service, loop, worker = (
            self._service,
            asyncio.get_running_loop(),
            self._service.ready_worker(),
        )
        count = len(self._request.prompts) * self._request.n
        if count > min(MAX_CHOICES, service.max_queue):
            raise Refusal(
                400, f"prompts × n must be at most {min(MAX_CHOICES, service.max_queue)}", "n"
            )
        if service.open_sequences + count > service.max_queue:
            raise Refusal(
                429,
                f"the server already has {service.open_sequences} sequences to finish",
                code="queue_full",
            )
        service.open_sequences += count
        try:
            to_loop: Any = loop.call_soon_threadsafe
            deliver = functools.partial(to_loop, self._pieces.put_nowait)
            self._sequences = await loop.run_in_executor(
                service.encoder, _sequences, service, self._request, deliver
            )
            worker.submit(self._sequences)
            yield
        finally:
            service.open_sequences -= count
            worker.cancel(self._sequences)

    async def _each_piece(self) -> AsyncIterator[Piece]:
        unfinished = len(self._sequences)
        while unfinished:
            piece = await self._pieces.get()
            if piece.finish_reason == "error":
                raise Refusal(
                    500, "the model could not compute this answer; the server's log says why"
                )
            self._generated[piece.choice] = piece.generated
            unfinished -= piece.finish_reason is not None
            yield piece

    def _usage(self) -> dict[str, int]:
        prompt = sum(sequence.prompt_length for sequence in self._sequences[:: self._request.n])
        generated = sum(self._generated.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
        }

    async def whole(self) -> Response:
        pieces = collections.defaultdict(list)
        async for piece in self._each_piece():
            pieces[piece.choice].append(piece)

        def joined(parts: list[Piece]) -> dict[str, Any]:
            text, tokens = "".join(p.text for p in parts), [t for p in parts for t in p.tokens]
            return self._request.choice(
                parts[-1]._replace(text=text, tokens=tokens), self._service.tokenizer, 0
            )

        def body() -> Response:
            choices = [joined(pieces[i]) for i in sorted(pieces)]
            return _json(self._head | {"choices": choices, "usage": self._usage()})

        return await asyncio.to_thread(body)  # Many log-probabilities would hold up all streams.

    async def events(self) -> AsyncGenerator[str]:
        def event(body: dict[str, Any]) -> str:
            return f"data: {json.dumps(body)}\n\n"

        tokenizer, offsets = self._service.tokenizer, collections.Counter[int]()
        try:
            async for piece in self._each_piece():
                yield event(
                    self._head
                    | {"choices": [self._request.choice(piece, tokenizer, offsets[piece.choice])]}
                )
                offsets[piece.choice] += sum(len(tokenizer.spell(t.id)) for t in piece.tokens)
            if self._request.stream_options.include_usage:
                yield event(self._head | {"choices": [], "usage": self._usage()})
        except Refusal as refusal:
            yield event(refusal.body)
        yield "data: [DONE]\n\n"


class _Reply(Response):
    """Runs an answer for as long as its client stays."""

    def __init__(self, answer: _Answer, streams: bool) -> None:
        super().__init__()
        self._answer, self._streams = answer, streams

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_in_time(message: Any) -> None:
            await asyncio.wait_for(send(message), _SEND_SECONDS)

        async def reply() -> None:
            if self._streams:
                await StreamingResponse(
                    self._answer.events(), media_type="text/event-stream"
                ).stream_response(send_in_time)
            else:
                await (await self._answer.whole())(scope, receive, send_in_time)

        async with self._answer.running():
            # The body has been read, so the only message left is that the client has gone.
            tasks = asyncio.ensure_future(reply()), asyncio.ensure_future(receive())
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:  # The server will wait no longer.
                return
            finally:
                for task in tasks:
                    task.cancel()
            if tasks[0].done() and not isinstance(tasks[0].exception(), TimeoutError):
                tasks[0].result()


def make_app(service: Service) -> fastapi.FastAPI:
    app = fastapi.FastAPI(openapi_url=None)
    model = {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "moe-jax",
    }

    async def check(http: fastapi.Request) -> None:
        check_caller(http, service.keys)

    guarded = fastapi.APIRouter(dependencies=[fastapi.Depends(check)])

    async def refuse(_http: fastapi.Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, error.detail)
        refusal = error if isinstance(error, Refusal) else Refusal(400, str(error))
        return _json(refusal.body, refusal.status)

    for kind in (Refusal, InputError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ready"}) if service.worker else _json({"status": "not ready"}, 503)

    @guarded.get("/metrics")
    def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [model]})

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != service.name:
            raise Refusal(404, f"this server has only {service.name}", "model", "model_not_found")
        return _json(model)

    async def answer(kind: Any, http: fastapi.Request) -> Response:
        request = kind.parse(await read_json(http))
        return _Reply(_Answer(service, request), request.stream)

    @guarded.post("/v1/completions")
    async def completions(http: fastapi.Request) -> Response:
        return await answer(CompletionRequest, http)

    @guarded.post("/v1/chat/completions")
    async def chat(http: fastapi.Request) -> Response:
        return await answer(ChatRequest, http)

    app.include_router(guarded)
    return app
