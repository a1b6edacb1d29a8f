"""Gives tokens fewer experts while the server is overloaded."""

import logging
from collections.abc import Callable

from moe_jax.errors import require
from moe_jax.operations.sensors import Sensors
from moe_jax.operations.settings import QoSSettings

log = logging.getLogger(__name__)

# Under what share of its limit each signal counts as calm.
_CALM = {"memory": 0.95, "temperature": 0.95, "pcie": 0.8, "queue_seconds": 0.5}
SIGNALS = tuple(_CALM)
_READ_SECONDS = 1.0
_MOST_PATIENCE = 32


class QoS:
    """Steps k down while any signal is over its limit, and up once all have long been calm. Each
    step up that has to be taken back doubles that time.

    Attributes:
        k: the most that a new sequence gets.
        uses_stand_ins: whether memory is so short that cold experts are not to be used.
        changes: how many steps it has taken.
    """

    def __init__(
        self, settings: QoSSettings, top_k: int, sensors: Sensors, clock: Callable[[], float]
    ) -> None:
        require(
            max(settings.min_k or 1, *settings.k_by_length.values(), 1) <= top_k,
            f"qos.min_k and qos.k_by_length must be at most the model's k, {top_k}",
        )
        self._settings = settings
        self._sensors = sensors
        self._clock = clock
        self.k = self._top_k = top_k
        self.uses_stand_ins = False
        self.changes = 0
        self.readings = dict[str, float]()
        self._read_at = self._down_at = self._calm_since = self._short_at = clock()
        self._patience = 1
        self._last_was_up = False

    def k_for(self, prompt_length: int, wanted: int | None) -> int:
        by_length = (k for least, k in self._settings.k_by_length.items() if prompt_length >= least)
        return min(self.k, wanted or self.k, *by_length)

    def _step(self, change: int, cause: str) -> None:
        self.k += change
        self.changes += 1
        self._last_was_up = change > 0
        log.warning("k is now %d: %s", self.k, cause)

    def _choose_stand_ins(self, now: float) -> None:
        memory = self.readings.get("memory", 0)
        limit = self._settings.memory
        if memory > _CALM["memory"] * limit:
            self._short_at = now
        stays = self.uses_stand_ins and now - self._short_at < self._settings.up_seconds
        if (memory > limit or stays) != self.uses_stand_ins:
            self.uses_stand_ins = not self.uses_stand_ins
            state = "on" if self.uses_stand_ins else "off"
            log.warning("Stand-ins for cold experts are %s: memory is at %.2f", state, memory)

    def tick(self, queue_seconds: float) -> None:
        settings = self._settings
        now = self._clock()
        if now < self._read_at or not (settings.min_k or settings.stand_ins):
            return
        self._read_at = now + min(_READ_SECONDS, settings.down_seconds)
        self.readings = self._sensors() | {"queue_seconds": queue_seconds}
        if settings.stand_ins:
            self._choose_stand_ins(now)
        ratios = {name: value / getattr(settings, name) for name, value in self.readings.items()}
        if any(ratio > _CALM[name] for name, ratio in ratios.items()):
            self._calm_since = now
        worst = max(ratios, key=ratios.__getitem__)
        if ratios[worst] > 1 and self.k > (settings.min_k or self.k) and now >= self._down_at:
            if self._last_was_up:
                self._patience = min(2 * self._patience, _MOST_PATIENCE)
            self._down_at = now + settings.down_seconds
            self._step(
                -1, f"{worst} is {self.readings[worst]:.2f}, over {getattr(settings, worst):g}"
            )
        elif now - self._calm_since >= self._patience * settings.up_seconds:
            self._calm_since = now
            if self._last_was_up:  # It has held.
                self._patience = max(1, self._patience // 2)
            if self.k < self._top_k:
                self._step(+1, "all signals are calm")
            else:
                self._last_was_up = False
