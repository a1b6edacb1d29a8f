"""One request, from its sequences to the last byte of its answer."""

import asyncio
import collections
import contextlib
import functools
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import NoReturn

from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from moe_jax.inference.sequence import Sequence
from moe_jax.serving.choices import ChoiceReader
from moe_jax.serving.connection import SEND_SECONDS
from moe_jax.serving.preparation import Caller, Prepared, prepare
from moe_jax.serving.protocol import MAX_CHOICES, Refusal, Request
from moe_jax.serving.service import Service, json_response
from moe_jax.serving.worker import Piece
from moe_jax.serving.writers import Delta, Head, Usage

TOO_FEW_EXPERTS = "a layer has too few healthy experts; the server's log says which"


class Answer:
    """One request's sequences, from their submission until they end or the client goes."""

    def __init__(self, service: Service, request: Request, tenant: int, key: str) -> None:
        self._key = key
        self._service = service
        self._request = request
        self._tenant = tenant
        self._pieces: asyncio.Queue[Piece] = asyncio.Queue()
        self._prepared: Prepared | None = None
        self._unfinished = 0  # Of its sequences, those that count towards the tenant's queue.
        self._generated: dict[int, int] = {}
        self._readers: dict[int, ChoiceReader] = {}
        self._arrival = time.perf_counter()
        self._writer = request.writer(Head(service.name, int(time.time())), service.tokenizer)

    @property
    def _sequences(self) -> list[Sequence]:
        return self._prepared.sequences if self._prepared else []

    def _admit(self, count: int) -> None:
        service = self._service
        tenant = self._tenant

        def refuse(cause: str, message: str, seconds: float = 1) -> NoReturn:
            service.metrics.refused.labels(service.tenants.names[tenant], cause).inc()
            raise Refusal(429, message, code=cause, retry_seconds=math.ceil(seconds))

        if not service.ready_worker().can_serve(tenant):
            raise Refusal(503, TOO_FEW_EXPERTS)
        if (waiting := service.open_sequences[tenant]) + count > service.max_queue:
            refuse("queue_full", f"the server already has {waiting} sequences to finish")
        if seconds := service.tenants.wait_for_turn(tenant):
            refuse("rate_limit_exceeded", "this key's limit of requests is reached", seconds)

    def _add_unfinished(self, count: int) -> None:
        self._unfinished += count
        self._service.open_sequences[self._tenant] += count

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        service = self._service
        loop = asyncio.get_running_loop()
        worker = self._service.ready_worker()
        count = len(self._request.prompts) * self._request.n
        if count > min(MAX_CHOICES, service.max_queue):
            limit = f"{MAX_CHOICES}, and the server's --max_queue of {service.max_queue}"
            raise Refusal(400, f"prompts × n must be at most {limit}", "n")
        self._admit(count)
        self._add_unfinished(count)
        try:

            def deliver(piece: Piece) -> None:
                loop.call_soon_threadsafe(self._pieces.put_nowait, piece)

            caller = Caller(self._tenant, self._key, self._arrival, deliver)
            work = functools.partial(prepare, service, self._request, caller)
            self._prepared = await service.encode(self._tenant, self._request, work)
            worker.submit(self._sequences)
            yield
        finally:
            self._add_unfinished(-self._unfinished)
            worker.cancel(self._sequences)

    async def _each_piece(self) -> AsyncIterator[Piece]:
        while self._unfinished:
            piece = await self._pieces.get()
            if piece.finish_reason == "unavailable":
                raise Refusal(503, TOO_FEW_EXPERTS)
            if piece.finish_reason == "error":
                raise Refusal(
                    500, "the model could not compute this answer; the server's log says why"
                )
            self._generated[piece.choice] = piece.generated
            if piece.finish_reason:  # At once, as the client may ask again when it has the answer.
                self._add_unfinished(-1)
            yield piece

    def _usage(self) -> Usage:
        n = self._request.n
        by_prompt = [self._sequences[i : i + n] for i in range(0, len(self._sequences), n)]
        return Usage(
            prompt=sum(choices[0].prompt_length for choices in by_prompt),
            cached=sum(min(choice.reused for choice in choices) for choices in by_prompt),
            completion=sum(self._generated.values()),
            reasoning=sum(reader.reasoning_tokens for reader in self._readers.values()),
        )

    def _delta(self, pieces: list[Piece]) -> Delta:
        assert self._prepared
        choice = pieces[0].choice
        if choice not in self._readers:
            tokenizer = self._service.tokenizer
            self._readers[choice] = ChoiceReader(self._request, self._prepared, choice, tokenizer)
        return self._readers[choice].read(pieces)

    async def whole(self) -> Response:
        pieces = collections.defaultdict(list)
        async for piece in self._each_piece():
            pieces[piece.choice].append(piece)

        def body() -> Response:
            deltas = [self._delta(pieces[i]) for i in sorted(pieces)]
            return json_response(self._writer.whole(deltas, self._usage()))

        return await asyncio.to_thread(body)  # Many log-probabilities would hold up all streams.

    async def events(self) -> AsyncGenerator[str]:
        def written(piece: Piece) -> str:
            return "".join(self._writer.events(self._delta([piece]), self._usage()))

        covers_prompt = self._request.echoes or self._request.return_experts
        error = None
        try:
            async for piece in self._each_piece():
                is_long = covers_prompt and piece.choice not in self._readers
                text = await asyncio.to_thread(written, piece) if is_long else written(piece)
                if text:
                    yield text
        except Refusal as refusal:
            error = refusal.body
        yield "".join(self._writer.last_events(self._usage(), error))


class Reply(Response):
    """Runs an answer for as long as its client stays."""

    def __init__(self, answer: Answer, streams: bool) -> None:
        super().__init__()
        self._answer = answer
        self._streams = streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            await asyncio.wait_for(send(message), SEND_SECONDS)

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
