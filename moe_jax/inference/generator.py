"""Text in, text out."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict, Unpack

from jax.typing import DTypeLike

from moe_jax.checkpoints.loading import Source, generation_settings, open_checkpoint, tokenizer_of
from moe_jax.config import Backend, Sampling
from moe_jax.config.sampling import sampling_defaults
from moe_jax.data import Tokenizer
from moe_jax.data.chat import Chat
from moe_jax.errors import InputError, require
from moe_jax.inference.answer_grammar import AnswerShape
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.text import TextStream
from moe_jax.offload.loading import load_for_engine
from moe_jax.parallel.mesh import MeshOption
from moe_jax.schema import Fields, Value

log = logging.getLogger(__name__)

_CACHE_TOKENS = 1 << 14
MAX_CACHE_TOKENS = 1 << 20

Prompt = str | list[int] | list[dict[str, str]]  # Text, token ids, or a conversation.


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling`."""

    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: dict[int, float]
    seed: int | None
    stop: str | Iterable[str]
    stop_token_ids: Iterable[int]
    ignore_eos: bool
    k: int | None


class Completion(NamedTuple):
    text: str
    tokens: list[int]  # All that were generated, with EOS or those of a stop string.
    finish_reason: str  # "stop" at EOS or a stop string, otherwise "length".


class ChatPiece(NamedTuple):
    text: str
    is_reasoning: bool
    experts: list[list[int]]


def prompt_tokens(
    tokenizer: Tokenizer, prompt: Prompt | Chat, limit: int | None = None
) -> list[int]:
    """A text that is far over `limit` tokens is refused before all of it is tokenised."""
    if isinstance(prompt, Chat):
        return tokenizer.encode_chat(prompt, limit)
    if isinstance(prompt, str):  # With no text, the model begins a new document.
        return tokenizer.encode_prompt(prompt, limit) or [tokenizer.separator]
    require(
        isinstance(prompt, Iterable) and not isinstance(prompt, Mapping),
        "a prompt is a text, a list of token ids or a list of messages, and generate takes a list "
        "of those: write generate([prompt])",
    )
    items: list[Value] = list(prompt)
    if items and all(isinstance(item, Mapping) for item in items):
        return tokenizer.encode_chat(Chat(items), limit)
    require(
        all(hasattr(item, "__index__") for item in items),
        "a prompt is a text, a list of token ids or a list of messages",
    )
    return [int(item) for item in items]


def new_text(engine: Engine, sequence: Sequence, stream: TextStream) -> str:
    """What a sequence's newest token adds to its text. A stop string finishes the sequence."""
    ended = sequence.finish_reason == "stop" or len(sequence.tokens) == sequence.prompt_length
    text = stream.add([] if ended else sequence.tokens[-1:], sequence.finish_reason is not None)
    if stream.stopped:
        engine.finish(sequence, "stop")
        sequence.finish_reason = "stop"  # Even if that token was also the last one allowed.
    return text


class Generator:
    """Generates from a run folder, a Hugging Face folder or a hub name.

    Args:
        source: a model, or its folder or name as for `moe_jax.load`.
        dtype: to hold the weights in. By default, the checkpoint's.
        step: which of a run's checkpoints to read. By default, the newest.
        tokenizer: "bytes", a hub name or a folder. By default, the model's own.
        backend: "auto", "cpu", "xla" or "mosaic".
        max_batch: how many prompts are continued at once.
        prefix_cache: whether a prompt that begins as an earlier one did skips that part's prefill.
        expert_memory: a budget for each device, such as "600MB". Experts beyond it are read when
            they are needed.
        profile: a folder from `moe-jax profile`. It decides which experts that budget starts with,
            or else which of them a mesh replicates.
        mesh: the devices to run on, such as "expert=4,model=2". By default, those of
            `jax.set_mesh`, or else the first.
    """

    def __init__(
        self,
        source: Source,
        dtype: DTypeLike | None = None,
        *,
        step: int | None = None,
        tokenizer: str | None = None,
        backend: Backend | None = None,
        max_batch: int = 8,
        prefix_cache: bool = True,
        expert_memory: int | str | None = None,
        profile: str | Path | None = None,
        mesh: MeshOption | None = None,
    ) -> None:
        require(1 <= max_batch <= 1024, f"max_batch must be from 1 to 1024, got {max_batch}")
        self.checkpoint = open_checkpoint(source, step, backend)
        self.tokenizer = tokenizer_of(self.checkpoint, tokenizer)
        self._defaults = sampling_defaults(generation_settings(self.checkpoint, tokenizer))
        self._prefix_cache = prefix_cache
        self.model, self.experts = load_for_engine(
            self.checkpoint, dtype, expert_memory, profile, mesh=mesh
        )
        self._max_batch = max_batch
        self._idle: Engine | None = None

    def generate(
        self, prompts: Iterable[Prompt], **sampling: Unpack[SamplingOptions]
    ) -> list[Completion]:
        """Continues each of several prompts. The options are the fields of `Sampling`."""
        require(
            not isinstance(prompts, str | Mapping),
            "generate takes a list: write generate([prompt])",
        )
        sequences = self._sequences(prompts, dict(sampling))
        texts: dict[Sequence, list[str]] = {sequence: [] for sequence in sequences}
        for sequence, text in self._run(sequences):
            texts[sequence].append(text)
            sequence.drawn_from = None  # It would keep its whole batch's logits alive.
        return [Completion("".join(texts[s]), s.generated, str(s.finish_reason)) for s in sequences]

    def stream(self, prompt: Prompt, **sampling: Unpack[SamplingOptions]) -> Iterator[str]:
        """Continues one prompt, and yields its text in pieces as they become certain."""
        sequences = self._sequences([prompt], dict(sampling))
        return (text for _, text in self._run(sequences) if text)

    def stream_chat(
        self,
        messages: list[dict[str, str]],
        with_experts: bool = False,
        **sampling: Unpack[SamplingOptions],
    ) -> Iterator[ChatPiece]:
        """Answers a conversation in pieces, each with `text`, `is_reasoning` and `experts`.

        Those are the experts [MoE layers, k] of the step that generated it, if `with_experts`.
        """
        from moe_jax.inference.answer_parser import AnswerParser  # It needs transformers.

        require(self.model.moe_layers or not with_experts, "a dense model has no experts")
        (sequence,) = self._sequences([messages], dict(sampling))
        sequence.records_experts = with_experts
        shape = AnswerShape.of_chat(self.tokenizer, sequence.tokens, has_tools=False)
        parser = AnswerParser(shape)
        for _, text in self._run([sequence], shape.shown_tokens(self.tokenizer)):
            experts = sequence.experts[-1].tolist() if with_experts else []
            for part in parser.add(text, is_last=sequence.finish_reason is not None):
                yield ChatPiece(part.text, part.kind == "reasoning", experts)

    def _sequences(self, prompts: Iterable[Prompt], options: Fields) -> list[Sequence]:
        known = [field.name for field in dataclasses.fields(Sampling)]
        for name in options:
            require(name in known, f"unknown option {name}; the options are {', '.join(known)}")
        sampling = Sampling(**self._defaults | options)
        sequences: list[Sequence] = []
        idle = sorted(options.keys() & {"top_k", "top_p", "min_p", "seed"})
        if idle and "temperature" not in options and not sampling.temperature:
            log.warning("Without a temperature above 0, nothing is changed by %s", ", ".join(idle))
        repeats: collections.Counter[tuple] = collections.Counter()
        for tokens in (prompt_tokens(self.tokenizer, prompt) for prompt in prompts):
            sequences.append(Sequence(tokens, sampling, repeat=repeats[tuple(tokens)]))
            repeats[tuple(tokens)] += 1
        return sequences

    def _engine(self, sequences: list[Sequence]) -> Engine:
        """The idle engine, unless another call has it or its cache is too small."""
        longest = max((s.prompt_length + s.sampling.max_tokens for s in sequences), default=1)
        longest = min(longest, self.model.config.context or longest, MAX_CACHE_TOKENS)
        engine = self._idle
        self._idle = None
        records = any(sequence.records_experts for sequence in sequences)
        if engine and engine.cache_tokens >= longest and (engine.records or not records):
            return engine
        eos_tokens = [self.tokenizer.separator, *self.model.config.end_tokens]
        size = max(_CACHE_TOKENS, 1 << (longest - 1).bit_length())
        return Engine(
            self.model,
            eos_tokens,
            max_batch=self._max_batch,
            cache_tokens=size,
            prefix_cache=self._prefix_cache,
            records=records,
            keeps_inputs=False,
            experts=self.experts,
        )

    def _run(
        self, sequences: list[Sequence], shown: Collection[int] = ()
    ) -> Iterator[tuple[Sequence, str]]:
        engine = self._engine(sequences)
        trained = self.model.config.trained_length
        try:
            for sequence in sequences:  # Before any work is done.
                engine.check(sequence)
            if trained and any(
                s.prompt_length + s.sampling.max_tokens > trained + 1 for s in sequences
            ):
                log.info(
                    "The model was trained on %d tokens at a time, and gets worse after that",
                    trained,
                )
            streams = {
                s: TextStream(self.tokenizer, s.tokens, s.sampling.stop, shown) for s in sequences
            }
            with contextlib.closing(engine.run(sequences)) as steps:
                for sequence in steps:
                    yield sequence, new_text(engine, sequence, streams[sequence])
        except InputError, GeneratorExit:  # Any other error may have left the cache half made.
            self._idle = engine
            raise
        self._idle = engine
