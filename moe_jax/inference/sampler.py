"""Chooses the next token on the host, each sequence from its own random stream."""

import numpy as np


def sample(logits: np.ndarray, temperature: float, top_p: float, rng: np.random.Generator) -> int:
    """Draws from softmax(logits / temperature), cut to the fewest tokens that hold `top_p` of it.

    Tokens as likely as the last one kept are kept too.
    """
    if temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()).astype(np.float64) / temperature)
    if top_p < 1:
        ranked = np.sort(weights)[::-1]
        totals = ranked.cumsum()
        weights[weights < ranked[totals.searchsorted(top_p * totals[-1])]] = 0
    totals = weights.cumsum()
    return int(totals.searchsorted(rng.random() * totals[-1], side="right"))
