"""LoRA (Hu et al., arXiv:2106.09685): which weights get adapters, and the frozen base beside them.

A run's state has None in place of each frozen weight, so those are neither copied nor saved. Each
step gets them separately.
"""

import jax
from flax import nnx

from moe_jax.config import FinetuneConfig
from moe_jax.errors import require
from moe_jax.model import Transformer
from moe_jax.model.adapted import Adapted
from moe_jax.parameters import map_parameters, update_info
from moe_jax.trees import PyTree, leaf_name

Base = dict[str, PyTree]  # The frozen weights by name.

_TARGET_OF_ROLE = {
    "mixer": "attention",
    "dense": "dense",
    "expert": "experts",
    "router": "routers",
}


def _is_target(config: FinetuneConfig, path: tuple[object, ...], weight: nnx.Variable) -> bool:
    info = weight.info
    is_matrix = info.is_matrix and min(weight.shape[-2:]) > 1
    is_named = _TARGET_OF_ROLE.get(info.role) in config.targets
    is_in_layer = path[0] == "blocks" and (not config.layers or path[1] in config.layers)
    return is_matrix and info.takes_adapter and is_named and is_in_layer


def add_adapters(config: FinetuneConfig, model: Transformer, key: jax.Array) -> None:
    """Freezes all of the model, and gives new adapters to the config's targets."""
    count = 0
    for path, module in list(nnx.iter_modules(model)):
        for name, weight in sorted(vars(module).items()):
            if not isinstance(weight, nnx.Variable):
                continue
            update_info(weight, is_frozen=True)
            if isinstance(weight, nnx.Param) and _is_target(config, (*path, name), weight):
                own_key = jax.random.fold_in(key, count)
                adapted = Adapted(weight, config.rank, config.alpha / config.rank, own_key)
                setattr(module, name, adapted)
                count += 1
    require(count, f"the model has none of finetune.targets {config.targets} in those layers")


def without_base(model: Transformer) -> Transformer:
    return map_parameters(lambda weight, info: None if info.is_frozen else weight, model)


def with_base(model: Transformer, base: Base) -> Transformer:
    def filled(path: tuple[object, ...], leaf: object) -> object:
        return base.get(leaf_name(path).removesuffix(".base"), leaf)

    return jax.tree.map_with_path(filled, model, is_leaf=lambda node: node is None)
