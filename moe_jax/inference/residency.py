"""Which experts stay in a fixed number of slots. An expert's *key* is layer · E + its number."""

from typing import NamedTuple

import numpy as np

PINNED_SHARE = 0.25
_HALF_LIFE = 32  # In steps of the whole model.


class Tiers(NamedTuple):
    """Keys, the most used first."""

    pinned: np.ndarray
    cached: np.ndarray  # At the start. These may be evicted.
    on_disk: np.ndarray


def assign_tiers(load: np.ndarray, slots: int, top_k: int) -> Tiers:
    """For a profile's load [L, E]. Room for one token's experts in one layer is never pinned."""
    order = np.argsort(-load.ravel(), kind="stable")
    pinned = (
        len(order) if slots >= len(order) else max(0, min(int(PINNED_SHARE * slots), slots - top_k))
    )
    return Tiers(order[:pinned], order[pinned:slots], order[slots:])


class Residency:
    """Evicts the expert of least decayed frequency. It starts full, with the tiers' experts."""

    def __init__(self, tiers: Tiers) -> None:
        count = sum(map(len, tiers))
        self._frequency = np.zeros(count)
        self._frequency[tiers.cached] = np.linspace(1, 0, len(tiers.cached))
        self._frequency[tiers.pinned] = np.inf
        self._resident = np.ones(count, bool)
        self._resident[tiers.on_disk] = False

    def next_step(self) -> None:
        self._frequency *= 0.5 ** (1 / _HALF_LIFE)

    def use(self, keys: np.ndarray) -> int:
        """Makes distinct `keys` resident. Returns how many had to be read."""
        self._frequency[keys] += 1
        misses = len(keys) - np.count_nonzero(self._resident[keys])
        if misses:
            worth = np.where(self._resident, self._frequency, np.inf)
            worth[keys] = np.inf
            self._resident[worth.argpartition(misses - 1)[:misses]] = False
            self._resident[keys] = True
        return int(misses)
