"""Runs a model over windows of text, and keeps how each token was routed."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_jax.analysis.trace import TraceWriter
from moe_jax.data.windows import Window
from moe_jax.inference.evaluation import Evaluation, scored, scoring_engine, summarise
from moe_jax.inference.sequence import Sequence
from moe_jax.offload.loading import Loaded
from moe_jax.routing import Routing

_SAMPLE_TOKENS = 768


class Sample(NamedTuple):
    """An even random sample of N tokens, in random order."""

    inputs: np.ndarray  # [N, L, D] what each router saw
    experts: np.ndarray  # [N, L] its first choice, or -1 if it made none


class Recorder:
    """Scores windows as `evaluate` does, and watches the engine meanwhile."""

    def __init__(self, loaded: Loaded, length: int) -> None:
        model = loaded.model
        self._engine = scoring_engine(loaded, length, self._observe)
        self._parts: dict[Sequence, list[tuple[np.ndarray, np.ndarray]]]
        self._parts = collections.defaultdict(list)
        self._own_totals: dict[str, float] = collections.defaultdict(float)
        shape = _SAMPLE_TOKENS, len(model.moe_layers)
        self._sample = Sample(
            np.empty((*shape, model.config.d_model), np.float32), np.empty(shape, int)
        )
        self._seen = 0
        self._rng = np.random.default_rng(0)

    @property
    def sample(self) -> Sample:
        order = self._rng.permutation(min(self._seen, _SAMPLE_TOKENS))
        return Sample(*(array[order] for array in self._sample))

    @property
    def router_values(self) -> dict[str, float]:
        """The routers' own losses and metrics, as means over the layers and the steps' tokens."""
        return {name: total / self._seen for name, total in self._own_totals.items()}

    def _observe(self, parts: dict[Sequence, slice], layers: list[Routing]) -> None:
        experts = np.stack([layer.experts for layer in layers], 1)
        gates = np.stack([layer.gates for layer in layers], 1)
        for sequence, part in parts.items():
            self._parts[sequence].append((experts[part], gates[part]))

        # Reservoir sampling: token n takes a random place among n, and is kept if that is in it.
        numbers = self._seen + np.arange(max(part.stop for part in parts.values()))
        places = np.where(numbers < _SAMPLE_TOKENS, numbers, self._rng.integers(numbers + 1))
        kept = np.flatnonzero(places < _SAMPLE_TOKENS)
        self._sample.experts[places[kept]] = experts[kept, :, 0]
        for index, layer in enumerate(layers):
            self._sample.inputs[places[kept], index] = np.asarray(layer.inputs)[kept]
        self._seen += len(numbers)
        for layer in layers:
            for name, value in (layer.losses | layer.metrics).items():
                self._own_totals[name] += float(value) * len(numbers) / len(layers)

    def run(self, windows: Iterable[Window]) -> Iterator[tuple[Sequence, np.ndarray, np.ndarray]]:
        """Each window as a finished sequence, with its experts and gates [tokens, L, K]."""
        for sequence in scored(self._engine, windows):
            experts, gates = map(np.concatenate, zip(*self._parts.pop(sequence), strict=True))
            yield sequence, experts, gates


class Recording(NamedTuple):
    evaluation: Evaluation
    sample: Sample
    router_values: dict[str, float]


def record(loaded: Loaded, windows: Iterable[Window], length: int, path: Path) -> Recording:
    """Writes the trace of windows that predict up to `length` tokens each."""
    model = loaded.model
    recorder = Recorder(loaded, length)
    writer = TraceWriter(path, list(model.moe_layers), model.moe.num_experts, model.moe.top_k)

    def written() -> Iterator[Sequence]:
        for sequence, experts, gates in recorder.run(windows):
            window = sequence.owner
            losses = -np.array([np.nan, *sequence.prompt_log_probs])
            losses[1:][~window.is_scored] = np.nan
            columns = window.tokens.astype(np.int32), losses, experts, gates
            first = 1 if window.continues else 0  # The window before has that token.
            writer.add(window.domain, *(column[first:] for column in columns))
            yield sequence

    try:
        return Recording(summarise(written()), recorder.sample, recorder.router_values)
    finally:
        writer.close()
