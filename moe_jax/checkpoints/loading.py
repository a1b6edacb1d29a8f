"""`load`: a trained model from disk."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.checkpoints.run_folder import RunFolder
from moe_jax.errors import InputError
from moe_jax.model import Transformer
from moe_jax.parallel import parameter_shardings
from moe_jax.trees import path_names


def load(source: str | Path, dtype: Any = None, *, step: int | None = None) -> Transformer:
    """The model in a run folder, even one that is still training.

    Under `jax.set_mesh`, each device reads only its own part. Otherwise the first reads all.

    Args:
        source: the run folder.
        dtype: "float32" or "bfloat16", to hold the weights and compute in; routers and norm
            scales stay in float32. By default the model is just as it was in training.
        step: which checkpoint to read. By default, the newest.
    """
    folder = RunFolder(source)
    config, steps = folder.read().config, folder.checkpoints.steps()
    if not steps or step not in (None, *steps):
        which = "yet" if step is None else f"of step {step!r}; it has {steps}"
        raise InputError(f"{folder.path} has no checkpoint {which}")

    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype or config.model.dtype).name
    settings = dataclasses.replace(config.model, dtype=name)  # type: ignore[arg-type]
    moe = dataclasses.replace(config.moe, backend="auto")  # This may be another machine.
    mesh = jax.sharding.get_mesh()

    def held_as(path: tuple, leaf: jax.ShapeDtypeStruct, where: Any) -> jax.ShapeDtypeStruct:
        stays = dtype is None or leaf.ndim == 1 or "router" in path_names(path)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype if stays else name, sharding=where)

    with jax.set_mesh(None):
        shapes = jax.eval_shape(lambda: Transformer(settings, moe, rngs=nnx.Rngs(0)))
        device = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        places = (
            jax.tree.map(lambda _: device, shapes)
            if mesh.empty
            else parameter_shardings(shapes, mesh)
        )
        like = {"model": jax.tree.map_with_path(held_as, shapes, places)}
        return folder.checkpoints.restore(step or steps[-1], like)["model"]
