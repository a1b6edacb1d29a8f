"""The settings that a compiled step takes as arguments, so that runs which differ only in them
share it."""

import copy
import dataclasses
import functools

import numpy as np

from moe_jax.config import Config
from moe_jax.schema import Section, flatten

Knobs = dict[str, np.generic]

MOE_KNOB_FIELDS = ("moe.balance_weight", "moe.z_weight", "moe.noise_std", "moe.noise_decay")
KNOB_FIELDS = (
    *("seed", *MOE_KNOB_FIELDS),
    *("optimizer.learning_rate", "optimizer.clip_norm", "optimizer.weight_decay"),
    *("optimizer.router.learning_rate", "optimizer.router.clip_norm"),
    *("optimizer.experts.learning_rate", "optimizer.experts.clip_norm"),
)


@functools.lru_cache(1)
def split_knobs(config: Config) -> tuple[Config, Knobs]:
    """The config with every knob at its default, and the knobs' own values."""
    fields = flatten(config.to_dict())

    def value(name: str) -> float:
        # A group without a setting of its own takes the optimizer's.
        own = fields[name]
        return fields[f"optimizer.{name.rpartition('.')[2]}"] if own is None else own

    knobs: Knobs = {name: np.float32(value(name)) for name in KNOB_FIELDS}
    knobs["seed"] = np.int32(config.seed)
    # A user's router may read any field of its config, so for it they keep their values.
    kept = () if config.moe.router in ("linear", "mlp") else MOE_KNOB_FIELDS
    return Config.from_dict({k: v for k, v in fields.items() if k not in knobs or k in kept}), knobs


def with_knobs[SomeSection: Section](
    section: SomeSection, knobs: Knobs, prefix: str = ""
) -> SomeSection:
    """A config that holds the knobs, which may be traced. They were checked before the split."""
    changed = copy.copy(section)
    for field in dataclasses.fields(section):
        name = prefix + field.name
        value = getattr(section, field.name)
        if isinstance(value, Section):
            value = with_knobs(value, knobs, f"{name}.")
        object.__setattr__(changed, field.name, knobs.get(name, value))
    return changed
