"""The expert layer over a mesh."""

import functools

import jax
import jax.numpy as jnp

from moe_jax.experts import ExpertParams, apply_experts
from moe_jax.experts.apply import backend_passes, check_inputs, expert_backend, run_layer
from moe_jax.experts.forms import OUTPUT, bias_name
from moe_jax.parallel.exchange import exchange_passes
from moe_jax.parallel.sharding import (
    TOKEN_AXES,
    axes_size,
    current_mesh,
    expert_specs,
    fitting_spec,
    with_auto_axes,
)


def apply_experts_sharded(
    params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array, backend: str = "auto"
) -> jax.Array:
    """`apply_experts` over the mesh of `jax.set_mesh`, with the same arguments and result.

    Tokens are split over the mesh's `data` and `expert` axes, experts over `expert`, and each
    expert's hidden width over `model`. The mesh need not have all three, or be there at all.
    """
    ambient = jax.sharding.get_abstract_mesh()
    if axes_size(ambient, tuple({"expert", "model"} & set(ambient.manual_axes))) > 1:
        # This device's experts would be taken for all of them, and the others' tokens dropped.
        raise ValueError("the sharded expert layer cannot run inside a shard_map over its own axes")
    mesh = current_mesh()
    if mesh is None or not experts.size:
        return apply_experts(params, x, experts, gates, backend)
    check_inputs(params, x, experts, gates)
    num_experts, width, _ = params.shape
    for axis, size, name in (("expert", num_experts, "experts"), ("model", width, "hidden units")):
        if size % axes_size(mesh, (axis,)):
            raise ValueError(
                f"the mesh's {axis} axis ({mesh.shape[axis]}) does not divide {size} {name}"
            )
    backend = expert_backend(backend, params.form, jnp.result_type(x, params.matrix_dtype))
    layer = functools.partial(_sharded, backend)
    return with_auto_axes(layer, fitting_spec(mesh, x.shape, TOKEN_AXES))(params, x, experts, gates)


@functools.partial(jax.jit, static_argnums=0)
def _sharded(
    backend: str, params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array
) -> jax.Array:
    mesh = jax.sharding.get_abstract_mesh()
    if params.form.has_biases:  # Each part of the hidden width adds its share of the output's bias.
        name = bias_name(OUTPUT)
        params = params.replace(**{name: params.arrays[name] / axes_size(mesh, ("model",))})

    def on_each_device(
        params: ExpertParams, x: jax.Array, experts: jax.Array, gates: jax.Array
    ) -> jax.Array:
        exchanges = axes_size(mesh, ("expert",)) > 1
        passes = exchange_passes(backend) if exchanges else backend_passes(backend, experts.size)
        y = run_layer(passes, params, x, experts, gates)
        return jax.lax.psum(y, "model") if axes_size(mesh, ("model",)) > 1 else y

    padding = ((0, -len(x) % axes_size(mesh, TOKEN_AXES)), (0, 0))
    experts = jnp.pad(experts.astype(jnp.int32), padding, constant_values=-1)
    tokens = fitting_spec(mesh, experts.shape, TOKEN_AXES)
    weights = expert_specs(params, mesh)
    layer = jax.shard_map(
        on_each_device, in_specs=(weights, tokens, tokens, tokens), out_specs=tokens, check_vma=True
    )
    return layer(params, jnp.pad(x, padding), experts, jnp.pad(gates, padding))[: len(x)]
