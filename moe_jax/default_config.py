"""The default settings as a ConfigDict, for config files to start from."""

from ml_collections import ConfigDict

from moe_jax.config import Config
from moe_jax.schema import Fields, Value


class _Defaults(ConfigDict):
    """Notes what is assigned, since `init_from` and sweeps tell a choice from a default."""

    def __setitem__(self, key: str, value: Value) -> None:
        super().__setitem__(key, value)
        self.__dict__.setdefault("assigned_keys", set()).add(key)


def _defaults(values: Fields) -> _Defaults:
    # Types and names are checked once, when this becomes a `Config`.
    section = _Defaults(type_safe=False)
    for key, value in values.items():
        section[key] = _defaults(value) if isinstance(value, dict) else value
    section.__dict__["assigned_keys"] = set()
    return section


def get_config() -> ConfigDict:
    return _defaults(Config().to_dict())
