"""What the engine works on."""

import dataclasses
import zlib
from collections.abc import Hashable

import numpy as np

from moe_jax.config import Sampling
from moe_jax.inference.prefix_cache import Chain
from moe_jax.inference.sampler import Constraint, Sampler
from moe_jax.trees import Array


@dataclasses.dataclass(eq=False)
class Sequence[Owner]:
    """A prompt, what is wanted of it, and how far that has come."""

    tokens: list[int]  # The prompt, then what has been generated.
    sampling: Sampling
    scores_prompt: bool = False
    owner: Owner = None  # type: ignore[assignment]  # For the caller's own use.
    top_logprobs: int = 0  # How many of the likeliest tokens to keep at each scored place.
    repeat: int = 0  # Copies of a prompt that differ in this get different draws from one seed.
    group: Hashable = None  # Groups share the engine evenly. Within one, the first comes first.
    tenant: int = 0  # Its row in the steering tables.
    in_rollout: bool = False  # Whether it gets the new version of an expert.
    cache_scope: str = ""  # Only sequences of one tenant and one scope share cached prefixes.
    records_experts: bool = False
    constraint: Constraint | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.k = self.sampling.k
        self.cached = 0  # How many tokens the KV cache has.
        self.reused = 0  # How many of the prompt's tokens came from the prefix cache.
        self.chain: Chain | None = None  # By which the prefix cache knows its pages.
        self.has_begun = False
        self.experts: list[np.ndarray] = []  # For each token so far, [L, K], if they are recorded.
        self.prompt_log_probs: list[float] = []  # Of each token but the first, if it is scored.
        self.prompt_top_logprobs: list[dict[int, float]] = []
        # The logits [N, V] of the step that gave its last token, and its own row of them.
        self.drawn_from: tuple[Array, int] | None = None
        self.finish_reason: str | None = None  # "stop", "length" or "error"
        self.failure = ""  # What the error was.
        seed = self.sampling.seed  # With the prompt, so that other prompts' draws are independent.
        prompt = zlib.crc32(repr(self.tokens).encode()) if seed is not None else 0
        rng = np.random.default_rng(None if seed is None else [seed, prompt, self.repeat])
        self.sampler = Sampler(self.sampling, self.tokens, rng, self.constraint)

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def logits(self) -> np.ndarray:
        """Those that its last token was drawn from. They reach the host only if this is read."""
        assert self.drawn_from
        logits, row = self.drawn_from
        return np.asarray(logits)[row]

    @property
    def is_prefilling(self) -> bool:
        """Whether it has more to take in than the token that it drew last."""
        return self.cached < max(self.prompt_length, len(self.tokens) - 1)

    @property
    def needs_every_token(self) -> bool:
        """Whether it wants something of its tokens that the prefix cache does not keep."""
        return self.scores_prompt or self.records_experts

    def rewind(self) -> None:
        """For when its part of the KV cache is lost. It keeps what it has generated."""
        self.cached = 0
        if self.generated:
            self.scores_prompt = False
        else:
            self.reused = 0
            self.prompt_log_probs = []
            self.prompt_top_logprobs = []
