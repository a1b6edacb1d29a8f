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
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import NoReturn

from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from moe_jax.errors import InputError, TooLong
from moe_jax.files import Json
from moe_jax.inference.generator import prompt_tokens
from moe_jax.inference.sequence import Sequence
from moe_jax.serving.connection import SEND_SECONDS
from moe_jax.serving.logprobs import Aligned, Aligner, Token
from moe_jax.serving.protocol import MAX_CHOICES, ChatRequest, Delta, Refusal, Request
from moe_jax.serving.service import Service, json_response
from moe_jax.serving.worker import Choice, Piece

TOO_FEW_EXPERTS = "a layer has too few healthy experts; the server's log says which"
_MAX_SCORES = 1_000_000  # Log-probabilities in one answer.


def _sequences(
    service: Service,
    request: Request,
    tenant: int,
    deliver: Callable[[Piece], None],
    arrival: float,
) -> list[Sequence]:
    engine = service.ready_worker().engine
    sampling = request.sampling()
    if request.k and not engine.model.config.moe_layers:
        raise Refusal(400, "the model is dense, so it has no k", "k")
    if (request.k or 1) > engine.model.moe.top_k:
        raise Refusal(400, f"k must be at most the model's {engine.model.moe.top_k}", "k")
    sequences: list[Sequence] = []
    scored = request.logprob_count is not None
    # Tenants share the engine evenly, or else requests do.
    group = tenant if service.settings.tenants else object()
    lot = random.random()
    for prompt in request.prompts:
        try:
            tokens = prompt_tokens(service.tokenizer, prompt, engine.max_length)
            engine.check(tokens, sampling)
        except InputError as error:
            field = "messages" if isinstance(request, ChatRequest) else "prompt"
            code = "context_length_exceeded" if isinstance(error, TooLong) else None
            raise Refusal(400, str(error), field, code) from None
        for repeat in range(request.n):
            sequence = Sequence(
                list(tokens),
                sampling,
                scores_prompt=scored and request.echo,
                owner=Choice(len(sequences), scored, deliver, lot, arrival),
                top_logprobs=request.logprob_count or 0,
                repeat=repeat,
                group=group,
                tenant=tenant,
            )
            sequences.append(sequence)
    places = (
        request.echo * s.prompt_length + min(sampling.max_tokens, engine.max_length)
        for s in sequences
    )
    if scored and sum(places) * (1 + sequences[0].top_logprobs) > _MAX_SCORES:
        raise Refusal(
            400, f"an answer may have up to {_MAX_SCORES:,} log-probabilities", "logprobs"
        )
    return sequences


def _scored_prompt(sequence: Sequence) -> list[Token]:
    first, *others = sequence.tokens[: sequence.prompt_length]
    if not sequence.prompt_log_probs:
        return list(map(Token, [first, *others]))
    top_logprobs = sequence.prompt_top_logprobs or [{}] * len(others)
    return [Token(first), *map(Token, others, sequence.prompt_log_probs, top_logprobs)]


class Answer:
    """One request's sequences, from their submission until they end or the client goes."""

    def __init__(self, service: Service, request: Request, tenant: int) -> None:
        self._service = service
        self._request = request
        self._tenant = tenant
        self._pieces: asyncio.Queue[Piece] = asyncio.Queue()
        self._sequences: list[Sequence] = []
        self._unfinished = 0  # Of its sequences, those that count towards the tenant's queue.
        self._generated: dict[int, int] = {}
        self._aligners: dict[int, Aligner] = {}
        self._arrival = time.perf_counter()
        prefix, whole, chunk = request.kinds
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": chunk if request.stream else whole,
            "created": int(time.time()),
            "model": service.name,
        }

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

            arguments = service, self._request, self._tenant, deliver, self._arrival
            self._sequences = await service.encode(
                self._tenant, self._request, functools.partial(_sequences, *arguments)
            )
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

    def _usage(self) -> dict[str, int]:
        prompt = sum(sequence.prompt_length for sequence in self._sequences[:: self._request.n])
        generated = sum(self._generated.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
        }

    def _echo(self, choice: int) -> tuple[str, list[Aligned]]:
        sequence = self._sequences[choice]
        prompt = self._request.prompts[choice // self._request.n]
        tokenizer = self._service.tokenizer
        first = sequence.tokens[0]
        if isinstance(prompt, str):  # A special token that it does not begin with was added.
            hides_first = not prompt.startswith(tokenizer.special_names.get(first, ""))
        else:
            hides_first = [first] == tokenizer.bos
        return self._aligners[choice].echo(_scored_prompt(sequence), hides_first)

    def _choice(self, pieces: list[Piece]) -> Json:
        """One choice's next pieces, as the protocol sends them."""
        last = pieces[-1]
        tokenizer = self._service.tokenizer
        text = ""
        tokens: list[Aligned] = []
        is_first = last.choice not in self._aligners
        if is_first:
            sequence = self._sequences[last.choice]
            self._aligners[last.choice] = Aligner(
                tokenizer, sequence.tokens[: sequence.prompt_length]
            )
            if self._request.echo:
                text, tokens = self._echo(last.choice)
        for piece in pieces:
            is_last = piece.finish_reason is not None
            tokens += self._aligners[last.choice].add(
                piece.token, piece.text, is_last, piece.is_eos
            )
        text += "".join(piece.text for piece in pieces)
        delta = Delta(last.choice, text, tokens, is_first, last.finish_reason, last.k)
        return self._request.choice(delta, tokenizer)

    async def whole(self) -> Response:
        pieces = collections.defaultdict(list)
        async for piece in self._each_piece():
            pieces[piece.choice].append(piece)

        def body() -> Response:
            choices = [self._choice(pieces[i]) for i in sorted(pieces)]
            return json_response(self._head | {"choices": choices, "usage": self._usage()})

        return await asyncio.to_thread(body)  # Many log-probabilities would hold up all streams.

    async def events(self) -> AsyncGenerator[str]:
        def event(body: Json) -> str:
            return f"data: {json.dumps(body)}\n\n"

        def event_of(piece: Piece) -> str:
            return event(self._head | {"choices": [self._choice([piece])]})

        try:
            async for piece in self._each_piece():
                has_echo = self._request.echo and piece.choice not in self._aligners
                yield await asyncio.to_thread(event_of, piece) if has_echo else event_of(piece)
            if self._request.stream_options.include_usage:
                yield event(self._head | {"choices": [], "usage": self._usage()})
        except Refusal as refusal:
            yield event(refusal.body)
        yield "data: [DONE]\n\n"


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
