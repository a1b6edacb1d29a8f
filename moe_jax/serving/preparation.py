"""Turns a request into sequences, or refuses it. This is slow, so it runs in a thread."""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

from moe_jax.errors import InputError, TooLong
from moe_jax.inference.answer_grammar import AnswerShape, answer_grammar
from moe_jax.inference.engine import Engine
from moe_jax.inference.generator import prompt_tokens
from moe_jax.inference.grammar import Matcher
from moe_jax.inference.sequence import Sequence
from moe_jax.serving.protocol import Refusal, Request
from moe_jax.serving.service import Service
from moe_jax.serving.worker import Choice, Piece

_MAX_LOGPROBS = 1_000_000  # In one answer.
_MAX_EXPERT_NUMBERS = 10_000_000


class Caller(NamedTuple):
    """Who asks, when, and where the pieces of the answer go."""

    tenant: int
    key: str  # The API key, or "" if the server has none.
    arrival: float
    deliver: Callable[[Piece], None]


class Prepared(NamedTuple):
    sequences: list[Sequence]
    shape: AnswerShape
    shown: frozenset[int]  # The special tokens whose names the answer's text has.


class _Limit(NamedTuple):
    field: str
    description: str
    tokens: float  # That each choice may generate within it.


def _check_experts(request: Request, engine: Engine) -> None:
    for field in ("k", "return_experts"):
        if getattr(request, field) and not engine.model.config.moe_layers:
            raise Refusal(400, f"the model is dense, so it takes no {field}", field)
    try:
        engine.check_k(request.k)
    except InputError as error:
        raise Refusal(400, str(error), "k") from None


def _max_tokens(request: Request, engine: Engine, prompts: list[list[int]]) -> int:
    """By default, as many as the context and the limits on an answer's size allow."""
    mean_prompt = sum(map(len, prompts)) / len(prompts)
    choices = len(prompts) * request.n
    limits = []
    if request.logprob_count is not None:
        room = _MAX_LOGPROBS / (choices * (1 + request.logprob_count))
        room -= mean_prompt if request.echoes else 0
        limits.append(_Limit("logprobs", f"{_MAX_LOGPROBS:,} log-probabilities", room))
    if request.return_experts:
        per_token = len(engine.model.config.moe_layers) * engine.model.moe.top_k
        room = _MAX_EXPERT_NUMBERS / (choices * per_token) - mean_prompt
        limits.append(_Limit("return_experts", f"{_MAX_EXPERT_NUMBERS:,} numbers of experts", room))
    wanted = request.max_tokens
    if wanted is None:
        wanted = max(1, int(min([engine.max_length, *(limit.tokens for limit in limits)])))
    for limit in limits:
        if min(wanted, engine.max_length) > limit.tokens:
            raise Refusal(400, f"an answer may have up to {limit.description}", limit.field)
    return wanted


def _matcher(service: Service, shape: AnswerShape) -> Matcher | None:
    if not shape.needs_grammar:
        return None
    grammars = service.ready_worker().grammars
    try:
        return grammars.compile(functools.partial(answer_grammar, shape))
    except InputError as error:
        raise Refusal(400, str(error), "tools" if shape.functions else "response_format") from None


def prepare(service: Service, request: Request, caller: Caller) -> Prepared:
    engine = service.ready_worker().engine
    tokenizer = service.tokenizer
    _check_experts(request, engine)
    try:
        prompts = [
            prompt_tokens(tokenizer, prompt, engine.max_length) for prompt in request.prompts
        ]
        for tokens in prompts:
            engine.check_prompt(tokens, grows=request.max_tokens != 0)
    except InputError as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        raise Refusal(400, str(error), request.prompt_field, code) from None
    sampling = request.sampling(service.sampling_defaults, _max_tokens(request, engine, prompts))
    engine.check_sampling(sampling)
    shape = request.shape(tokenizer, prompts[0])
    matcher = _matcher(service, shape)
    shown = shape.shown_tokens(tokenizer)

    scored = request.logprob_count is not None
    # Tenants share the engine evenly, or else requests do.
    group = caller.tenant if service.settings.tenants else object()
    # Those who hold different keys of no tenant may be strangers to each other too.
    scope = repr((caller.key if caller.tenant == 0 else "", request.cache_salt))
    lot = random.random()
    sequences: list[Sequence] = []
    for tokens in prompts:
        for repeat in range(request.n):
            sequence = Sequence(
                list(tokens),
                sampling,
                scores_prompt=scored and request.echoes,
                owner=Choice(len(sequences), scored, shown, caller.deliver, lot, caller.arrival),
                top_logprobs=request.logprob_count or 0,
                repeat=repeat,
                group=group,
                tenant=caller.tenant,
                cache_scope=scope,
                records_experts=request.return_experts,
                constraint=matcher and matcher.copy(),
            )
            sequences.append(sequence)
    return Prepared(sequences, shape, shown)
