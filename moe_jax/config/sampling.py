"""The settings of one generation."""

from dataclasses import dataclass
from typing import Annotated

from moe_jax.errors import require
from moe_jax.schema import (
    Count,
    Fraction,
    Index,
    Range,
    Section,
    Weight,
)


@dataclass(frozen=True, kw_only=True)
class Sampling(Section):
    """How a prompt is continued.

    Attributes:
        max_tokens: the most tokens to add.
        temperature: divides the logits. At 0, the likeliest token is always taken.
        top_p: draw only from the likeliest tokens that together have this probability.
        seed: the same seed gives the same text. By default each draw is new.
        stop: strings that end the text, and are left out of it.
        k: how many experts each token gets, up to the model's own number, which is the default.
    """

    max_tokens: Index = 128
    temperature: Weight = 0.0
    top_p: Fraction = 1.0
    seed: Annotated[int, Range("at least 0", lambda v: v >= 0)] | None = None
    stop: tuple[str, ...] = ()
    k: Count | None = None

    def _check_together(self) -> None:
        require(
            len(self.stop) <= 16 and all(0 < len(stop) <= 1000 for stop in self.stop),
            "stop takes up to 16 strings, of 1 to 1,000 characters each",
        )
