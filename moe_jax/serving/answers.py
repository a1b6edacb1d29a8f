"""One request, from its sequences to the last byte of its answer."""

import asyncio
import collections
import contextlib
import functools
import json
import math
import random
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, NoReturn

from starlette.responses import Response, StreamingResponse

from moe_jax.errors import InputError
from moe_jax.inference.generator import prompt_tokens
from moe_jax.inference.sequence import Sequence
from moe_jax.serving.protocol import (
    MAX_CHOICES,
    ChatRequest,
    Piece,
    Refusal,
    Request,
)
from moe_jax.serving.service import Service, json_response
from moe_jax.serving.worker import Choice

TOO_FEW_EXPERTS = "a layer has too few healthy experts; the server's log says which"
_MAX_SCORES = 1_000_000  # Log-probabilities in one answer.
_SEND_SECONDS = 60  # A client that reads nothing for so long has gone.
_CHARS_PER_TOKEN = 32  # A longer text cannot fit, and is refused before it is tokenised.


def _sequences(service: Service, request: Request, tenant: int, deliver: Any) -> list[Sequence]:
    engine, sampling = service.ready_worker().engine, request.sampling()
    if request.k and not engine.model.config.moe_layers:
        raise Refusal(400, "the model is dense, so it has no k", "k")
    if (request.k or 1) > engine.model.moe.top_k:
        raise Refusal(400, f"k must be at most the model's {engine.model.moe.top_k}", "k")
    sequences: list[Sequence] = []
    scored = request.alternatives is not None
    field = "messages" if isinstance(request, ChatRequest) else "prompt"
    # Tenants share the engine evenly, or else requests do.
    group, lot = tenant if service.settings.tenants else object(), random.random()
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
            choice = Choice(len(sequences), request.echo, scored, deliver, lot)
            options = {"owner": choice, "alternatives": request.alternatives or 0, "repeat": repeat}
            options |= {"group": group, "tenant": tenant}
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


class Answer:
    """One request's sequences, from their submission until they end or the client goes."""

    def __init__(self, service: Service, request: Request, tenant: int) -> None:
        self._service, self._request, self._tenant = service, request, tenant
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

    def _admit(self, count: int) -> None:
        service, tenant = self._service, self._tenant

        def refuse(cause: str, message: str, seconds: float = 1) -> NoReturn:
            service.metrics.refused.labels(service.tenants.names[tenant], cause).inc()
            raise Refusal(429, message, code=cause, retry_seconds=math.ceil(seconds))

        if not service.ready_worker().can_serve(tenant):
            raise Refusal(503, TOO_FEW_EXPERTS)
        if (waiting := service.open_sequences[tenant]) + count > service.max_queue:
            refuse("queue_full", f"the server already has {waiting} sequences to finish")
        if seconds := service.tenants.wait_for_turn(tenant):
            refuse("rate_limit_exceeded", "this key's limit of requests is reached", seconds)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        service = self._service
        loop = asyncio.get_running_loop()
        worker = self._service.ready_worker()
        count = len(self._request.prompts) * self._request.n
        if count > min(MAX_CHOICES, service.max_queue):
            raise Refusal(
                400, f"prompts × n must be at most {min(MAX_CHOICES, service.max_queue)}", "n"
            )
        self._admit(count)
        service.open_sequences[self._tenant] += count
        try:
            to_loop: Any = loop.call_soon_threadsafe
            deliver = functools.partial(to_loop, self._pieces.put_nowait)
            self._sequences = await service.encode(
                self._tenant, _sequences, service, self._request, self._tenant, deliver
            )
            worker.submit(self._sequences)
            yield
        finally:
            service.open_sequences[self._tenant] -= count
            worker.cancel(self._sequences)

    async def _each_piece(self) -> AsyncIterator[Piece]:
        unfinished = len(self._sequences)
        while unfinished:
            piece = await self._pieces.get()
            if piece.finish_reason == "unavailable":
                raise Refusal(503, TOO_FEW_EXPERTS)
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
            return json_response(self._head | {"choices": choices, "usage": self._usage()})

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


class Reply(Response):
    """Runs an answer for as long as its client stays."""

    def __init__(self, answer: Answer, streams: bool) -> None:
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
