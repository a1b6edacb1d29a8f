"""Single experts of a loaded model, whether it holds them or a cache does: runs one, reads it
again, or gives it other weights. An expert's *key* is layer · E + its number."""

from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from moe_jax.checkpoints.pieces import Pieces, one_after_another, read_expert
from moe_jax.experts import ExpertParams
from moe_jax.experts.provider import Provider, Spread, apply_provided
from moe_jax.model.feed_forward import Experts
from moe_jax.offload.loading import Loaded
from moe_jax.offload.slots import put_expert
from moe_jax.parallel.mesh import only_on_mesh

_apply = jax.jit(apply_provided, static_argnums=(4, 5))


def outputs_of(
    provider: Provider, numbers: Sequence[int] | np.ndarray, x: np.ndarray, backend: str
) -> np.ndarray:
    """[M, N, D] of M of a provider's experts, each for all of x [N, D].

    `numbers` may also be [M, N], for an expert whose replicas share the tokens.
    """
    count = len(numbers)
    by_token = np.broadcast_to(np.reshape(numbers, (count, -1)), (count, len(x)))
    experts = by_token.reshape(-1, 1).astype(np.int32)
    gates = np.ones(experts.shape, np.float32)
    distinct = count * (jax.device_count() if isinstance(provider, Spread) else 1)
    backend = "xla" if backend == "mosaic" else backend  # Which takes no float32 inputs.
    with only_on_mesh(None):  # Experts that are spread bring their own.
        y, _ = _apply(provider, np.tile(x, (count, 1)), experts, gates, backend, distinct)
    return np.asarray(y, np.float32).reshape(count, *x.shape)


def _slots(experts: Experts, expert: int) -> np.ndarray:
    """Those that hold it in a layer's stacks."""
    if experts.slots is None:
        return np.array([expert])
    slots = np.asarray(experts.slots.get_raw_value())[expert]
    return slots[slots >= 0]


def mean_cosines(outputs: np.ndarray) -> np.ndarray:
    """[M, M] between each two experts' outputs [M, N, D] for the same inputs."""
    with np.errstate(all="ignore"):
        unit = outputs / np.maximum(np.linalg.norm(outputs, axis=-1, keepdims=True), 1e-30)
        flat = unit.reshape(len(outputs), -1)
        return flat @ flat.T / outputs.shape[1]


def expert_outputs(loaded: Loaded, layer: int, experts: Sequence[int], x: np.ndarray) -> np.ndarray:
    """As `outputs_of`, for the MoE layer of that number."""
    backend = loaded.model.moe.backend
    moe = list(loaded.model.moe_layers.values())[layer]
    if moe.expert_input_scale is not None:  # On the host, as `moe.expert_inputs` would do it.
        x = x * np.asarray(moe.expert_input_scale[...])
    if loaded.cache:
        return outputs_of(*loaded.cache.borrow(layer, np.asarray(experts)), x, backend)
    module = moe.experts
    slots = np.array([np.resize(_slots(module, expert), len(x)) for expert in experts])
    return outputs_of(module.provider, slots, x, backend)


class ExpertStore:
    """Reads, runs and replaces single experts. Use it only between the engine's steps.

    Attributes:
        versions: by key, the files of the experts that are not the checkpoint's. Each holds an
            expert's arrays, one after another.
        changes: how many times an expert's weights in memory have been replaced.
        rebind: is told the number of a layer whose arrays are new.
    """

    def __init__(self, loaded: Loaded, pieces: Pieces) -> None:
        self.loaded = loaded
        self.pieces = pieces
        self.versions = dict[int, Path]()
        self.layers, self._modules = zip(*loaded.model.moe_layers.items(), strict=True)
        self.shape = len(self.layers), loaded.model.moe.num_experts
        self.changes = 0
        self.rebind: Callable[[int], None] = lambda _: None

    def name(self, key: int) -> str:
        return f"expert {key % self.shape[1]} of layer {self.layers[key // self.shape[1]]}"

    def is_resident(self, key: int) -> bool:
        return not self.loaded.cache or self.loaded.cache.has(key)

    def is_unreadable(self, key: int) -> bool:
        return self.loaded.cache is not None and key in self.loaded.cache.unreadable

    def outputs(self, key: int, x: np.ndarray) -> np.ndarray:
        layer, expert = divmod(key, self.shape[1])
        return expert_outputs(self.loaded, layer, [expert], x)[0]

    def like(self, key: int) -> ExpertParams:
        """Its weights, as shapes."""
        return self.pieces.expert_likes[self.layers[key // self.shape[1]]]

    def read_file(self, key: int, file: Path) -> ExpertParams:
        """A version of it."""
        return read_expert(file, self.like(key))

    def read_original(self, key: int) -> ExpertParams:
        """Its weights in the checkpoint."""
        layer, expert = divmod(key, self.shape[1])
        return next(self.pieces.experts(self.layers[layer], [expert]))

    def _read(self, key: int, file: Path | None) -> ExpertParams:
        return self.read_file(key, file) if file else self.read_original(key)

    def read(self, key: int) -> ExpertParams:
        """Its weights as they are on disk."""
        return self._read(key, self.versions.get(key))

    def put(self, key: int, matrices: ExpertParams) -> None:
        """Overwrites the copy in memory."""
        self.changes += 1
        if self.loaded.cache:
            self.loaded.cache.overwrite(key, matrices)
            return
        layer, expert = divmod(key, self.shape[1])
        module = self._modules[layer].experts
        for slot in _slots(module, expert).tolist():
            module.set_params(put_expert(module.params, slot, matrices))
        self.rebind(layer)

    def reload(self, key: int) -> None:
        if self.loaded.cache and key not in self.versions:
            self.loaded.cache.files.repair(key)
        self.install(key, self.versions.get(key))

    def install(self, key: int, file: Path | None) -> None:
        """Makes a file, or else the checkpoint, the source of an expert. Or it raises."""
        if cache := self.loaded.cache:
            self.changes += 1
            own = one_after_another(file, self.like(key)) if file else cache.files.places[key]
            cache.move(key, own)
        else:
            self.put(key, self._read(key, file))
        if file:
            self.versions[key] = file
        else:
            self.versions.pop(key, None)
