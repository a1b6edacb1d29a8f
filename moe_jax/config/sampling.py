"""The settings of one generation."""

from dataclasses import dataclass, field
from typing import Annotated

from moe_jax.errors import InputError, require
from moe_jax.schema import Count, Fields, Fraction, Index, Range, Section, Weight

_Penalty = Annotated[float, Range("between -2 and 2", lambda v: -2 <= v <= 2)]
_Factor = Annotated[float, Range("between 0.01 and 100", lambda v: 0.01 <= v <= 100)]
_Bias = Annotated[float, Range("between -100 and 100", lambda v: -100 <= v <= 100)]

_FROM_CHECKPOINT = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True, kw_only=True)
class Sampling(Section):
    """How a prompt is continued. A checkpoint's `generation_config.json` may change the defaults.

    Attributes:
        max_tokens: the most tokens to add.
        min_tokens: no EOS or stop token is drawn before this many have been added.
        temperature: divides the logits. At 0, the likeliest token is always taken.
        top_k: draw only from this many of the likeliest tokens. 0 means all.
        top_p: draw only from the likeliest tokens that together have this probability.
        min_p: draw only from tokens with at least this share of the likeliest one's probability.
        repetition_penalty: divides the positive logits, and multiplies the negative ones, of the
            tokens that are in the prompt or have been generated.
        frequency_penalty: is taken from a token's logit for each time that it has been generated.
        presence_penalty: is taken from the logit of each token that has been generated.
        logit_bias: by token id, a number to add to its logit.
        seed: the same seed gives the same text. By default each draw is new.
        stop: strings that end the text, and are left out of it.
        stop_token_ids: tokens that end the text as EOS does.
        ignore_eos: whether to go on after EOS.
        k: how many experts each token gets, up to the model's own number, which is the default.
    """

    max_tokens: Index = 128
    min_tokens: Index = 0
    temperature: Weight = 0.0
    top_k: Index = 0
    top_p: Fraction = 1.0
    min_p: Fraction = 0.0
    repetition_penalty: _Factor = 1.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: dict[Index, _Bias] = field(default_factory=dict)
    seed: Annotated[int, Range("at least 0", lambda v: v >= 0)] | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[Index, ...] = ()
    ignore_eos: bool = False
    k: Count | None = None

    def _check_together(self) -> None:
        require(
            len(self.stop) <= 16 and all(0 < len(stop) <= 1000 for stop in self.stop),
            "stop takes up to 16 strings, of 1 to 1,000 characters each",
        )
        for name in ("logit_bias", "stop_token_ids"):
            require(len(getattr(self, name)) <= 4096, f"{name} takes up to 4,096 tokens")


def sampling_defaults(generation: Fields) -> Fields:
    """The fields of `Sampling` that a checkpoint's `generation_config.json` sets."""
    defaults = {key: generation[key] for key in _FROM_CHECKPOINT if generation.get(key) is not None}
    if generation.get("do_sample"):
        defaults.setdefault("temperature", 1.0)
    elif generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if defaults.get("top_k") == -1:  # Some write that for "all".
        defaults["top_k"] = 0
    try:
        Sampling(**defaults)
    except InputError as error:
        raise InputError(f"in the model's generation_config.json, {error}") from None
    return defaults
