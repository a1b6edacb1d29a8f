"""The default settings as a ConfigDict, for config files to start from."""

from ml_collections import ConfigDict

from moe_jax.config import Config


def get_config() -> ConfigDict:
    # Types and names are checked once, when this becomes a `Config`.
    return ConfigDict(Config().to_dict(), type_safe=False)
