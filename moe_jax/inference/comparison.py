"""How far two models' predictions differ on a text. Only one model is in memory at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.inference.evaluation import perplexity
from moe_jax.inference.pool import pages_for
from moe_jax.inference.runner import Batch, Runner
from moe_jax.model.mixers import Places, Room, Runs
from moe_jax.offload.budget import LONG_CHUNK
from moe_jax.offload.loading import Loaded

_LOGITS_AT_ONCE = 128  # Tokens.


class Outputs(NamedTuple):
    """What a model made of some windows of text."""

    hidden: np.ndarray  # [T, D] the last block's output at each token that has a next one.
    logits: Callable[[np.ndarray], jax.Array]  # Of some of those, as [1, t, D].


class Comparison(NamedTuple):
    """Of a second model with a first, on the same tokens."""

    tokens: int
    perplexities: tuple[float, float]
    kl: float  # KL(first ‖ second) in nats a token.


def _batches(windows: Sequence[np.ndarray], count: int, length: int, k: int) -> Iterator[Batch]:
    pages = np.arange(count * pages_for(length), dtype=np.int32).reshape(count, -1)
    for own in itertools.batched(windows, count, strict=False):
        tokens, positions, top_k = np.zeros((3, count * length), np.int32)
        rows = np.full(count * length, -1, np.int32)
        inputs = [window[:-1] for window in own]
        used = slice(sum(map(len, inputs)))
        tokens[used] = np.concatenate(inputs)
        positions[used] = np.concatenate([np.arange(len(row)) for row in inputs])
        rows[used] = np.repeat(np.arange(len(inputs)), list(map(len, inputs)))
        top_k[used] = k
        sizes = np.array([len(row) for row in inputs] + [0] * (count - len(inputs)), np.int32)
        ends = np.cumsum(sizes, dtype=np.int32)
        runs = Runs(ends - sizes, ends, np.full_like(sizes, -1), np.arange(count, dtype=np.int32))
        yield Batch(tokens, Places(rows, positions, pages, pages, runs), top_k, None)


def outputs_for(loaded: Loaded, windows: Sequence[np.ndarray]) -> Outputs:
    """It takes many windows in one step, so that an expert cache reads each expert seldom."""
    length = max(map(len, windows)) - 1
    count = min(len(windows), max(1, LONG_CHUNK // length))
    pages = count * pages_for(length)
    runner = Runner(
        loaded.model,
        Room(pages, pages, count),
        records=False,
        keeps_inputs=False,
        steers=False,
        experts=loaded.cache,
    )
    hidden = [
        np.asarray(runner.run(batch)[0])[0, batch.places.sequences >= 0]
        for batch in _batches(windows, count, length, loaded.model.moe.top_k)
    ]
    return Outputs(np.concatenate(hidden), runner.logits)


@jax.jit
def _sums(first: jax.Array, second: jax.Array, targets: jax.Array) -> jax.Array:
    """Both losses and the KL, over the tokens whose target is not -1."""
    p, q = map(jax.nn.log_softmax, (first, second))
    losses = [-jnp.take_along_axis(own, targets[:, None], 1)[:, 0] for own in (p, q)]
    by_token = jnp.stack([*losses, jnp.sum(jnp.exp(p) * (p - q), 1)])
    return jnp.where(targets[None] >= 0, by_token, 0).sum(1)


def compare(first: Outputs, second: Outputs, windows: Sequence[np.ndarray]) -> Comparison:
    targets = np.concatenate([window[1:] for window in windows]).astype(np.int32)
    totals = np.zeros(3)
    for start in range(0, len(targets), _LOGITS_AT_ONCE):
        places = start + np.arange(_LOGITS_AT_ONCE)
        own = np.where(places < len(targets), targets.take(places, mode="clip"), -1)
        logits = (o.logits(o.hidden.take(places, 0, mode="clip")[None]) for o in (first, second))
        totals += np.asarray(_sums(*logits, own))
    before, after, kl = (totals / len(targets)).tolist()
    return Comparison(len(targets), (perplexity(before), perplexity(after)), kl)
