"""Which experts stay in a fixed number of slots. An expert's *key* is layer · E + its number."""

import math
from typing import NamedTuple

import numpy as np

from moe_jax.errors import require

_PINNED_SHARE = 0.25
_HALF_LIFE = 32  # In steps of the whole model.


class Tiers(NamedTuple):
    """Keys, the most used first."""

    pinned: np.ndarray
    cached: np.ndarray  # At the start. These may be evicted.
    on_disk: np.ndarray


def count_slots(
    budget: int, slot_bytes: int, layers: int, num_experts: int, devices: int = 1
) -> int:
    """How many experts a budget on each device holds. A prompt needs all of a layer's at once."""
    least = math.ceil(num_experts / devices) * slot_bytes
    share = "each device's share of " if devices > 1 else ""
    require(
        budget >= least,
        f"--expert_memory must be at least {math.ceil(least / 1000)}kB, "
        f"for {share}a layer's {num_experts} experts",
    )
    return min(budget // slot_bytes * devices, layers * num_experts)


def assign_tiers(load: np.ndarray, slots: int) -> Tiers:
    """For a profile's load [L, E]. Room for two layers' experts is not pinned, and among equal
    loads the layers take turns. An infinite load marks an expert that must be pinned."""
    layers, experts = load.shape
    order = np.lexsort((np.tile(np.arange(experts), layers), -load.ravel()))
    pinned = min(int(_PINNED_SHARE * slots), max(0, slots - 2 * experts), np.count_nonzero(load))
    reserved = int(np.isinf(load).sum())
    require(
        not reserved or slots >= min(len(order), reserved + experts),
        f"--expert_memory holds {slots} experts, too few for a layer's {experts} "
        f"beside the {reserved} that are reserved",
    )
    pinned = len(order) if slots >= len(order) else max(pinned, reserved)
    return Tiers(order[:pinned], order[pinned:slots], order[slots:])


class Residency:
    """Evicts the expert of least decayed frequency. It starts full, with the tiers' experts.

    Attributes:
        slot: by key, the slot that it has, or -1.
    """

    def __init__(self, tiers: Tiers) -> None:
        self._owner = np.concatenate([tiers.pinned, tiers.cached])
        self.slot = np.full(sum(map(len, tiers)), -1)
        self.slot[self._owner] = np.arange(len(self._owner))
        self._frequency = np.zeros(len(self.slot) + 1)  # The last is that of an empty slot, -1.
        self._frequency[tiers.cached] = np.linspace(1, 0, len(tiers.cached))
        self._frequency[-1] = -1
        self._pinned = len(tiers.pinned)

    def next_step(self) -> None:
        self._frequency[:-1] *= 0.5 ** (1 / _HALF_LIFE)

    def note_use(self, keys: np.ndarray, weights: np.ndarray | float = 1.0) -> None:
        self._frequency[keys] += weights

    def admit(self, keys: np.ndarray, kept: np.ndarray | None = None) -> np.ndarray:
        """Gives slots to those of the distinct `keys` that have none, and returns them.

        Slots that are pinned, `kept` or held by `keys` are not taken, so the last may get none.
        """
        slots = self.slot[keys]
        missing = keys[slots < 0]
        if not len(missing):
            return missing
        worth = self._frequency[self._owner]
        worth[: self._pinned] = worth[slots[slots >= 0]] = np.inf
        if kept is not None:
            worth[kept] = np.inf
        missing = missing[: np.count_nonzero(worth < np.inf)]
        taken = worth.argpartition(len(missing) - 1)[: len(missing)]
        evicted = self._owner[taken]
        self.slot[evicted[evicted >= 0]] = -1
        self._owner[taken] = missing
        self.slot[missing] = taken
        return missing

    def give_up(self, key: int) -> None:
        """Empties the slot of a key that was admitted but will not be read."""
        self._owner[self.slot[key]] = -1
        self.slot[key] = -1
