"""A predictor that learns from traffic: an LSTM from a token, and the experts of the token before
it, to the experts of all its layers."""

import collections
import logging
import math
import zipfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from moe_jax.errors import InputError, first_line, require
from moe_jax.files import replacing
from moe_jax.kernels.conversion import converted
from moe_jax.model import Transformer
from moe_jax.offload.prefetch import Step
from moe_jax.quantization import is_quantized
from moe_jax.trees import named_leaves, with_leaves

log = logging.getLogger(__name__)

HISTORY_VERSION = 1
_WIDTH = 64
_STRETCH = 16
_STRETCHES_PER_UPDATE = 16
_WARM_TOKENS = 1000
_KEPT_TOKENS = 16_000
_REQUESTS = 1000
_EPOCHS = 12
_WEIGHT_BESIDE_LOOKAHEAD = 0.05
_OPTIMIZER = optax.adamw(1e-2, weight_decay=0.1)


class _Stretch(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: np.ndarray  # [N]
    chosen: np.ndarray  # [N, L, E] whether each got each expert


class _Row(NamedTuple):
    """What is known of the sequence in one row of the batch."""

    position: int  # Of its last token.
    state: np.ndarray  # The LSTM's.
    recent: list[tuple[int, np.ndarray]]  # Its latest tokens, each with its chosen experts.


class _Network(nnx.Module):
    def __init__(self, d_model: int, keys: int, rngs: nnx.Rngs) -> None:
        self.inputs = nnx.Linear(d_model + keys, _WIDTH, rngs=rngs)
        self.cells = nnx.List(nnx.OptimizedLSTMCell(_WIDTH, _WIDTH, rngs=rngs) for _ in range(2))
        self.outputs = nnx.Linear(_WIDTH, keys, rngs=rngs)

    def __call__(self, state: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From a state [4, T, width]: the next, and each expert's log-odds [T, L · E]."""
        x = self.inputs(inputs)
        states = list[jax.Array]()
        for cell, carry in zip(self.cells, (state[:2], state[2:]), strict=True):
            carried, y = cell((carry[0], carry[1]), x)
            x = x + y
            states = [*states, *carried]
        return jnp.stack(states), self.outputs(x)


@jax.jit(static_argnums=0)
def _predict(
    graph: nnx.GraphDef, params: nnx.State, state: jax.Array, inputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return nnx.merge(graph, params)(state, inputs)


@jax.jit(static_argnums=0)
def _update(
    graph: nnx.GraphDef,
    params: nnx.State,
    moments: optax.OptState,
    inputs: jax.Array,
    chosen: jax.Array,
) -> tuple[nnx.State, optax.OptState]:
    """One step on stretches [tokens, stretches, ...]."""

    def loss(params: nnx.State) -> jax.Array:
        start = jnp.zeros((4, inputs.shape[1], _WIDTH))
        logits = jax.lax.scan(lambda *step: _predict(graph, params, *step), start, inputs)[1]
        return optax.sigmoid_binary_cross_entropy(logits, chosen).mean()

    updates, moments = _OPTIMIZER.update(jax.grad(loss)(params), moments, params)
    return optax.apply_updates(params, updates), moments


class History:
    """It first learns from 1,000 decoded tokens, again whenever it has twice as many, and then
    every 1,000 requests, from the last 16,000. Each step of the engine takes one small update.

    Args:
        model: whose routing to predict.
        with_lookahead: whether to join its guess with lookahead's, where that has one.
        file: where it is kept across restarts. It holds weights, and no text.

    Attributes:
        distance: the recent Jaccard distance between its k best and the experts chosen.
    """

    def __init__(self, model: Transformer, with_lookahead: bool, file: Path | None = None) -> None:
        self._embedding = jax.tree.map(np.asarray, model.embedding[...])
        self._joins = with_lookahead
        self._file = file
        self._shape = (len(model.moe_layers), model.moe.num_experts)
        self._k = model.moe.top_k
        network = _Network(model.config.d_model, self._shape[0] * self._shape[1], nnx.Rngs(0))
        self._graph, state = nnx.split(network)
        self._params = self._restored(state)
        self._is_trained = bool(file and file.exists())
        self._moments = _OPTIMIZER.init(self._params)
        self._rng = np.random.default_rng(0)
        self._rows: dict[int, _Row] = {}
        self._stretches = collections.deque[_Stretch](maxlen=_KEPT_TOKENS // _STRETCH)
        self._due_at: float = _KEPT_TOKENS if self._is_trained else _WARM_TOKENS
        self._tokens = self._requests = self._updates_left = 0
        self._next_positions: dict[int, int] = {}  # By row of the batch.
        self.distance = 1.0
        blank = _Stretch(np.zeros(_STRETCH + 1, int), np.zeros((_STRETCH + 1, *self._shape), bool))
        self._updated([blank] * _STRETCHES_PER_UPDATE)  # Compiles it.

    def _restored(self, fresh: nnx.State) -> nnx.State:
        if not (self._file and self._file.exists()):
            return fresh
        try:
            with np.load(self._file, allow_pickle=False) as saved:
                require(saved["version"] == HISTORY_VERSION, "it needs a newer moe-jax")
                leaves = {name: saved[name] for name in named_leaves(fresh)}
            shapes = [leaf.shape for leaf in jax.tree.leaves(fresh)]
            require([leaf.shape for leaf in leaves.values()] == shapes, "it is of another model")
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot use {self._file}: {first_line(error)}") from None
        return with_leaves(fresh, map(jnp.asarray, leaves.values()))

    def _save(self, file: Path) -> None:
        try:
            with replacing(file) as out:
                np.savez(out, version=HISTORY_VERSION, **named_leaves(self._params))
        except OSError as error:
            log.error("Cannot save the history predictor: %s", first_line(error))

    def _inputs(self, tokens: np.ndarray, before: np.ndarray) -> np.ndarray:
        table = self._embedding
        rows = table.rows(tokens) if is_quantized(table) else table[tokens]
        embedded = np.array(converted(rows, np.float32)).reshape(*tokens.shape, -1)
        embedded /= np.sqrt(np.mean(embedded**2, -1, keepdims=True)) + 1e-9
        return np.concatenate([embedded, before.reshape(*tokens.shape, -1)], -1, dtype=np.float32)

    def _updated(self, stretches: list[_Stretch]) -> tuple[nnx.State, optax.OptState]:
        tokens, chosen = (np.stack(column, 1) for column in zip(*stretches, strict=True))
        inputs = self._inputs(tokens[1:], chosen[:-1])
        targets = chosen[1:]
        targets = targets.reshape(*inputs.shape[:2], -1).astype(np.float32)
        return _update(self._graph, self._params, self._moments, inputs, targets)

    def _begin_round(self) -> None:
        self._requests = 0
        self._updates_left = -(-_EPOCHS * len(self._stretches) // _STRETCHES_PER_UPDATE)

    def _take_update(self) -> None:
        picks = self._rng.integers(len(self._stretches), size=_STRETCHES_PER_UPDATE)
        self._params, self._moments = self._updated([self._stretches[i] for i in picks])
        self._updates_left -= 1
        self._is_trained |= not self._updates_left
        if self._file and not self._updates_left:
            self._save(self._file)

    def learn_now(self) -> None:
        """A whole round of updates at once, on the tokens that it has kept."""
        self._begin_round()
        while self._updates_left:
            self._take_update()

    def _learn(self) -> None:
        if self._tokens >= self._due_at:
            self._due_at = 2 * self._due_at if self._due_at < _KEPT_TOKENS else math.inf
            self._begin_round()
        elif self._requests >= _REQUESTS:
            self._begin_round()
        if self._updates_left:
            self._take_update()

    def _continued(self, row: int, position: int) -> _Row | None:
        """What is known of a row, if the token at `position` follows on from that."""
        known = self._rows.get(row)
        return known if known and known.position + 1 == position else None

    def begin(self, step: Step) -> None:
        self._step = step
        self._logits = None
        real = step.rows[step.rows >= 0].tolist()
        for row, position in zip(real, step.positions.tolist(), strict=False):
            if self._next_positions.get(row) != position:  # A cached prefix may have been skipped.
                self._requests += 1
            self._next_positions[row] = position + 1
        if len(set(real)) < len(real):  # A prefill needs nearly every expert anyway.
            return
        state = np.zeros((4, len(step.rows), _WIDTH), np.float32)
        before = np.zeros((len(step.rows), *self._shape), bool)
        for place, row in enumerate(real):
            if known := self._continued(row, step.positions[place]):
                state[:, place] = known.state
                _, before[place] = known.recent[-1]
        inputs = self._inputs(step.tokens, before)
        self._state, logits = map(np.asarray, _predict(self._graph, self._params, state, inputs))
        self._logits = logits.reshape(before.shape)

    def scores(self, layer: int, ahead: np.ndarray | None) -> np.ndarray | None:
        own = self._logits[:, layer] if self._logits is not None and self._is_trained else None
        if not self._joins or ahead is None:
            return own
        spread = ahead.std(1, keepdims=True)
        return ahead if own is None else ahead + _WEIGHT_BESIDE_LOOKAHEAD * spread * own

    def end(self, experts: list[np.ndarray]) -> None:
        if self._logits is None:
            return
        tokens, rows, positions, _ = self._step
        chosen = (np.stack(experts, 1)[..., None] == np.arange(self._shape[1])).any(2)
        guessed = self._logits >= np.sort(self._logits)[..., -self._k, None]
        for place, row in enumerate(rows[rows >= 0].tolist()):
            known = self._continued(row, positions[place])
            recent = known.recent if known else []
            recent.append((tokens[place], chosen[place]))
            if len(recent) > _STRETCH:
                self._stretches.append(_Stretch(*map(np.array, zip(*recent, strict=True))))
                recent = recent[-1:]
                self._tokens += _STRETCH
            self._rows[row] = _Row(positions[place], self._state[:, place], recent)
            in_both = np.sum(guessed[place] & chosen[place])
            overlap = in_both / np.sum(guessed[place] | chosen[place])
            self.distance += (1 - overlap - self.distance) / 100
        self._learn()
