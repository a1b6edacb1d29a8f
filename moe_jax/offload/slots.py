"""Stacks of experts on one device or spread over a mesh, whose slots can be overwritten."""

import functools
from collections.abc import Callable

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_jax.experts import ExpertParams
from moe_jax.experts.rows import as_bits
from moe_jax.parallel.mesh import mesh_of


def spread_stacks[Stacks](parts: list[Stacks], mesh: Mesh) -> Stacks:
    """Joins each device's own stacks, in the mesh's order, without copying them."""
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def join(*arrays: jax.Array) -> jax.Array:
        shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, list(arrays))

    return jax.tree.map(join, *parts)


def with_expert(stacks: ExpertParams, slot: int, matrices: ExpertParams) -> ExpertParams:
    return jax.tree.map(
        lambda w, matrix: as_bits(w).at[slot].set(as_bits(matrix)).view(w.dtype), stacks, matrices
    )


def update_slot(
    stacks: ExpertParams, slot: int, update: Callable[[ExpertParams, int], ExpertParams]
) -> ExpertParams:
    """Runs `update(stacks, slot)` on the device that has the slot, and on no other."""
    mesh = mesh_of(stacks)
    if mesh is None:
        return update(stacks, slot)

    def part_on(device: jax.Device, array: jax.Array) -> jax.Array:
        return next(shard.data for shard in array.addressable_shards if shard.device == device)

    parts = [jax.tree.map(functools.partial(part_on, d), stacks) for d in mesh.devices.flat]
    owner, own_slot = divmod(slot, parts[0].shape[0])
    with jax.set_mesh(None):
        parts[owner] = update(parts[owner], own_slot)
    return spread_stacks(parts, mesh)


_with_expert_in_place = jax.jit(with_expert, donate_argnums=0)


def put_expert(stacks: ExpertParams, slot: int, matrices: ExpertParams) -> ExpertParams:
    """It consumes `stacks`."""
    return update_slot(stacks, slot, functools.partial(_with_expert_in_place, matrices=matrices))
